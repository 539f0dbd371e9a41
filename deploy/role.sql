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

CREATE PUBLICATION :"name" FOR TABLE :tables WITH (publish_via_partition_root);

-- SELECT serves the copy and large values that an update left out. Partitions are read directly, so
-- each needs the grant; for those made later, use ALTER DEFAULT PRIVILEGES.
SELECT format('GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, :'name'),
       format('GRANT SELECT ON %s TO %I', c.oid::regclass, :'name')
FROM pg_publication p
JOIN pg_publication_rel ON prpubid = p.oid
CROSS JOIN LATERAL (SELECT prrelid UNION SELECT relid FROM pg_partition_tree(prrelid) WHERE isleaf) AS read (oid)
JOIN pg_class c ON c.oid = read.oid
WHERE pubname = :'name' \gexec

COMMIT;
