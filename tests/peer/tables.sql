-- The tables that both tools capture. These rows reach Kafka through the copy.
CREATE EXTENSION hstore;
CREATE EXTENSION citext;
CREATE EXTENSION ltree;
CREATE EXTENSION postgis;
CREATE EXTENSION vector;
CREATE TYPE size AS ENUM ('small', 'large');
CREATE TYPE dimensions AS (width int, unit text);
CREATE DOMAIN weight AS numeric(7,3);
CREATE DOMAIN label AS varchar(12);

CREATE TABLE numbers (id int PRIMARY KEY, yes bool, small smallint, medium int, big bigint, object oid,
    single real, double float8, cents numeric(12,2), whole numeric(30), free numeric, cash money, kilos weight);
CREATE TABLE special_numbers (id int PRIMARY KEY, single real, double float8, cents numeric(12,2), free numeric);
CREATE TABLE times (id int PRIMARY KEY, day date, t0 time(0), t3 time(3), t6 time, zoned_time timetz,
    s0 timestamp(0), s3 timestamp(3), s6 timestamp, z0 timestamptz(0), z3 timestamptz(3), z6 timestamptz,
    span interval);
CREATE TABLE endless_times (id int PRIMARY KEY, day date, s3 timestamp(3), s6 timestamp, z6 timestamptz);
CREATE TABLE texts (id int PRIMARY KEY, padded char(5), bounded varchar(30), free text, folded citext,
    tag label, doc json, tree jsonb, page xml, ref uuid, fit size, path ltree, pairs hstore, lexemes tsvector);
CREATE TABLE binaries (id int PRIMARY KEY, bytes bytea, one bit(1), twelve bit(12), bounded varbit(20),
    free varbit);
CREATE TABLE others (id int PRIMARY KEY, host inet, network cidr, mac macaddr, mac8 macaddr8,
    ints int4range, bigs int8range, nums numrange, days daterange, stamps tsrange, zoned tstzrange, spot point);
CREATE TABLE unknowns (id int PRIMARY KEY, pair dimensions, place pg_lsn, gaps int4multirange,
    query tsquery);
CREATE TABLE figures (id int PRIMARY KEY, round circle, square box, endless line, segment lseg, route path,
    area polygon);
CREATE TABLE lists (id int PRIMARY KEY, yeses bool[], smalls smallint[], ints int[], bigs bigint[],
    singles real[], doubles float8[], cents numeric(8,2)[], frees numeric[], words text[], bounded varchar(5)[],
    padded char(3)[], refs uuid[], days date[], clocks time[], stamps timestamp[], zoned timestamptz[],
    docs json[], trees jsonb[], fits size[], bytes bytea[], hosts inet[]);
CREATE TABLE shapes (id int PRIMARY KEY, flat geometry, round geography, placed geometry(Point, 3857));
CREATE TABLE vectors (id int PRIMARY KEY, dense vector(3), half halfvec(3), sparse sparsevec(5));

CREATE TABLE people (id int PRIMARY KEY, name text NOT NULL, email varchar(200), phone varchar(10),
    notes text, secret text, visits int NOT NULL, joined timestamptz NOT NULL, born date NOT NULL,
    balance numeric(8,2) NOT NULL);
CREATE TABLE defaults (id serial PRIMARY KEY, tier text NOT NULL DEFAULT 'basic', score int DEFAULT 7,
    active bool NOT NULL DEFAULT true, made timestamptz DEFAULT now());
CREATE TABLE toasted (id int PRIMARY KEY, n int, free text, tree jsonb, bytes bytea, words text[], ints int[],
    bigs bigint[], refs uuid[], pairs hstore);
ALTER TABLE toasted ALTER free SET STORAGE EXTERNAL, ALTER tree SET STORAGE EXTERNAL,
    ALTER bytes SET STORAGE EXTERNAL, ALTER words SET STORAGE EXTERNAL, ALTER ints SET STORAGE EXTERNAL,
    ALTER bigs SET STORAGE EXTERNAL, ALTER refs SET STORAGE EXTERNAL, ALTER pairs SET STORAGE EXTERNAL;
CREATE TABLE full_rows (id int PRIMARY KEY, code text NOT NULL, region int NOT NULL, body text);
ALTER TABLE full_rows REPLICA IDENTITY FULL, ALTER body SET STORAGE EXTERNAL;
CREATE TABLE keyless (n int, word text);
ALTER TABLE keyless REPLICA IDENTITY FULL;
CREATE TABLE wide_keys (word text, ref uuid, cents numeric(8,2), day date, stamp timestamp, zoned timestamptz,
    double float8, bytes bytea, n int, PRIMARY KEY (ref, word, cents, day, stamp, zoned, double, bytes));
CREATE TABLE growing (id int PRIMARY KEY, word text);
CREATE SCHEMA "Back Office";
CREATE TABLE "Back Office"."Price List" ("Id" int PRIMARY KEY, "net price" numeric(6,2));

CREATE SCHEMA tenant_1;
CREATE SCHEMA tenant_2;
CREATE TABLE tenant_1.visits (id int PRIMARY KEY, reason text);
CREATE TABLE tenant_2.visits (id int PRIMARY KEY, reason text);

CREATE SCHEMA events;
CREATE TABLE events.outbox (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text NOT NULL,
    type text NOT NULL, version int, payload jsonb);

CREATE PROCEDURE fill(base int) LANGUAGE sql AS $$
INSERT INTO numbers VALUES
    (base + 1, true, 12, 123456, 9007199254740993, 99, 2.25, 0.3, 4321.05, 123456789012345678901234567890,
     2.718281828, 56.78, 1.5),
    (base + 2, false, -32768, -2147483648, -9223372036854775808, 4294967295, -3.4e38, 5e-324, -0.01, -1, -250,
     -1000000.25, -0.001),
    (base + 3, true, 0, 0, 0, 0, 1e7, 1e21, 1.28, 255, 0.00, 0, 0),
    (base + 4, true, 1, 1, 1, 1, 0.001, 0.0001234, 327.68, 0, 1e30, 0.01, 9999.999);
INSERT INTO special_numbers VALUES (base + 1, 'NaN', 'NaN', 'NaN', 'NaN'),
    (base + 2, 'Infinity', '-Infinity', 0, 'Infinity'), (base + 3, '-0', '-0', 0, '-Infinity');
INSERT INTO times VALUES
    (base + 1, '2031-07-04', '08:09:10', '08:09:10.25', '08:09:10.000321', '08:09:10.75-05', '2031-07-04 08:09:10',
     '2031-07-04 08:09:10.25', '2031-07-04 08:09:10.000321', '2031-07-04 08:09:10-05',
     '2031-07-04 08:09:10.25-05', '2031-07-04 08:09:10.0003-05', '2 years 5 months 17 days 01:02:03.5'),
    (base + 2, '1901-01-01', '00:00', '23:59:59.999', '23:59:59.999999', '00:30+02', '1901-01-01',
     '1969-12-31 23:59:59.001', '1969-12-31 23:59:59.000001', '1970-01-01Z', '1970-01-01Z', '1970-01-01Z',
     '-3 months 2 days -00:00:00.25');
INSERT INTO endless_times VALUES (base + 1, NULL, 'infinity', 'infinity', 'infinity'),
    (base + 2, NULL, '-infinity', '-infinity', '-infinity'),
    (base + 3, '0044-03-15 BC', '9999-12-31 23:59:59', '0001-01-01', '9999-12-31 23:59:59Z');
INSERT INTO texts VALUES
    (base + 1, 'xy', 'crème brûlée 🍮', E'a\tb "c" d\\e\nf \x1f \x7f / \u2028', 'CamelCase', 'red',
     '{"z": 1.10,  "y": [true]}', '{"z": 18446744073709551617, "y": null}', '<a b="c">d</a>',
     '0f8fad5b-d9cb-469f-a165-70867728950e', 'large', 'a.b.c', 'k=>v, "q\""=>NULL, a=>1', 'cat:1 dog:2A'),
    (base + 2, '', '', '', '', '', 'null', '""', '', 'ffffffff-ffff-ffff-ffff-ffffffffffff', 'small', '', '', '');
INSERT INTO binaries VALUES (base + 1, '\xfbff003e', B'1', B'101000000011', B'100000001', B'01'),
    (base + 2, '', B'0', B'000000000000', B'', B'1');
INSERT INTO others VALUES
    (base + 1, '2001:db8::1/64', '198.51.100.0/24', '00:00:5e:00:53:01', '00:00:5e:ef:10:00:00:01',
     '[2,9)', '(,7]', '(0.5,2.5]', '[2031-01-01,)', '[2031-01-01 01:00,2031-01-02)',
     '[2031-01-01 01:00Z,)', '(-0.5,3)');
INSERT INTO unknowns VALUES (base + 1, '(3,"light year")', '1/A0', '{[1,3)}', 'a & b');
INSERT INTO figures VALUES (base + 1, '<(1,2),3>', '(2,3),(0,1)', '{1,-1,0.5}', '[(0,0),(1,2)]', '[(0,0),(1,2),(3,0)]',
    '((0,0),(1,2),(3,0))');
INSERT INTO lists VALUES
    (base + 1, '{f,NULL}', '{-1}', '{4,NULL,6}', '{9007199254740993}', '{0.5}', '{1e10,0.25}', '{12.50,NULL}',
     '{1.5,100}', '{a,"b c","d\"e\\",NULL,"NULL",""}', '{ab}', '{a}', '{0f8fad5b-d9cb-469f-a165-70867728950e}',
     '{2031-07-04}', '{08:09:10.25}', '{"2031-07-04 08:09:10.25"}', '{"2031-07-04 08:09:10.25-05"}',
     ARRAY['[1, 2]'::json], ARRAY['{"a":1}'::jsonb], '{small,large}', ARRAY['\xfbff'::bytea], '{192.0.2.7}');
INSERT INTO lists (id, ints, words) VALUES (base + 2, '{}', '{}');
INSERT INTO shapes VALUES
    (base + 1, 'LINESTRING(0 0, 1.5 2)', 'POINT(10.75 59.91)', 'SRID=3857;POINT(3 4)'),
    (base + 2, 'SRID=4326;POINT Z(1 2 3)', 'POLYGON((0 0, 0 1, 1 1, 0 0))', NULL);
INSERT INTO vectors VALUES (base + 1, '[1,0.5,-2]', '[1,0.5,-2]', '{1:1.5,4:2}/5');
INSERT INTO numbers (id) VALUES (base + 9);
INSERT INTO times (id) VALUES (base + 9);
INSERT INTO texts (id) VALUES (base + 9);
INSERT INTO binaries (id) VALUES (base + 9);
INSERT INTO others (id) VALUES (base + 9);
INSERT INTO unknowns (id) VALUES (base + 9);
INSERT INTO figures (id) VALUES (base + 9);
INSERT INTO lists (id) VALUES (base + 9);
INSERT INTO shapes (id) VALUES (base + 9);
INSERT INTO vectors (id) VALUES (base + 9);

INSERT INTO people VALUES
    (base + 1, 'Åse 🍮 Example', 'ase@example.com', '5550100', 'first', 's', 3, '2031-01-01Z', '1990-05-06', 1.25),
    (base + 2, 'B', NULL, NULL, NULL, NULL, 0, '2031-01-02Z', '1991-05-06', 0),
    (base + 3, '', '', '', '', '', 1, '2031-01-03Z', '1992-05-06', -4);
INSERT INTO defaults VALUES (base + 1, 'gold', 1, false, '2031-01-01Z');
INSERT INTO toasted SELECT base + 1, 0, repeat('t', 2100), jsonb_agg(n), convert_to(repeat('b', 2100), 'UTF8'),
    array_agg(n::text), array_agg(n), array_agg(n::bigint), array_agg(md5(n::text)::uuid),
    hstore('k', repeat('h', 2100)) FROM generate_series(1, 600) n;
INSERT INTO full_rows VALUES (base + 1, 'A' || base, 1, repeat('f', 2100));
INSERT INTO keyless VALUES (base + 1, 'one');
INSERT INTO wide_keys VALUES (E'é🍮\x1f"' || base, '0f8fad5b-d9cb-469f-a165-70867728950e', 12.50, '2031-07-04',
    '2031-07-04 08:09:10.25', '2031-07-04 08:09:10.25Z', 1e10, '\xfbff', 0);
INSERT INTO growing VALUES (base + 1, 'one');
INSERT INTO "Back Office"."Price List" VALUES (base + 1, 0.75);
INSERT INTO tenant_1.visits VALUES (base + 1, 'first');
INSERT INTO tenant_2.visits VALUES (base + 1, 'second');
$$;
CALL fill(0);

CREATE PUBLICATION app FOR TABLES IN SCHEMA public, "Back Office", tenant_1, tenant_2, events;
