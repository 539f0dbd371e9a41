-- The Compose file's database: two small tables, and walferry's role.

CREATE TABLE customers (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL
);
CREATE TABLE orders (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id bigint NOT NULL REFERENCES customers,
    total numeric(12, 2) NOT NULL,
    placed_at timestamptz NOT NULL DEFAULT now()
);
INSERT INTO customers (name) SELECT 'customer ' || n FROM generate_series(1, 10) AS n;
INSERT INTO orders (customer_id, total) SELECT n % 10 + 1, n * 1.25 FROM generate_series(1, 100) AS n;

-- For a database of your own, `walferry setup` prints these statements, and any others that it needs.
CREATE ROLE walferry LOGIN REPLICATION PASSWORD 'walferry';
GRANT SELECT ON customers, orders TO walferry;
CREATE PUBLICATION walferry FOR TABLE customers, orders WITH (publish_via_partition_root);
