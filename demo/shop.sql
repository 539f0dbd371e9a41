CREATE TABLE customers (
    id    int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    email text NOT NULL UNIQUE,
    tags  text[] NOT NULL DEFAULT '{}'
);

CREATE TABLE products (
    sku   text PRIMARY KEY,
    name  text NOT NULL,
    price numeric(10, 2) NOT NULL,
    stock int NOT NULL
);

CREATE TABLE orders (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    customer_id int NOT NULL REFERENCES customers,
    sku         text NOT NULL REFERENCES products,
    status      text NOT NULL DEFAULT 'new',
    placed_at   timestamptz NOT NULL DEFAULT now()
);

INSERT INTO customers (email) SELECT format('customer%s@example.com', n) FROM generate_series(1, 500) n;

INSERT INTO products VALUES
    ('KETTLE', 'Steel kettle', 39.90, 10000),
    ('MUG', 'Enamel mug', 8.50, 10000),
    ('TEA', 'Black tea, 250 g', 6.25, 10000);

INSERT INTO orders (customer_id, sku, status)
SELECT 1 + n % 500, (ARRAY['KETTLE', 'MUG', 'TEA'])[1 + n % 3], 'shipped' FROM generate_series(1, 10000) n;

-- One sale: an order is placed and its product's stock falls, in one transaction.
CREATE PROCEDURE sell() LANGUAGE sql AS $$
    WITH sold AS (
        UPDATE products SET stock = stock - 1
        WHERE sku = (SELECT sku FROM products ORDER BY random() LIMIT 1)
        RETURNING sku
    )
    INSERT INTO orders (customer_id, sku) SELECT 1 + floor(random() * 500), sku FROM sold
$$;
