-- The least that walferry needs: a publication, and a role that may replicate and read its tables.
-- Run it in the source database as an administrator, then give the role a password:
--
--   psql -d shop -v tables='public.customers, public.orders' -f deploy/role.sql
--   psql -d shop -c '\password walferry'
--
-- `-v name=...` names the role and the publication something other than walferry.
-- Every table needs a primary key or another replica identity: without one, PostgreSQL rejects
-- UPDATE and DELETE on a published table.

\set ON_ERROR_STOP on
\if :{?name}
\else
  \set name walferry
\endif

BEGIN;

-- On RDS and Aurora, leave out REPLICATION and add: GRANT rds_replication TO :"name";
CREATE ROLE :"name" LOGIN REPLICATION;
SELECT format('GRANT CONNECT ON DATABASE %I TO %I', current_database(), :'name') \gexec

CREATE PUBLICATION :"name" FOR TABLE :tables;

-- SELECT serves the copy and large values that an update left out. Partitions are read directly, so
-- each needs the grant; for those made later, use ALTER DEFAULT PRIVILEGES.
SELECT format('GRANT USAGE ON SCHEMA %I TO %I', schemaname, :'name'),
       format('GRANT SELECT ON %I.%I TO %I', schemaname, tablename, :'name')
FROM pg_publication_tables
WHERE pubname = :'name' \gexec

COMMIT;
