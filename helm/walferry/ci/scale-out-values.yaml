# Two pipelines split one table by its key. Each has a publication, a slot and topics of its own:
#
#   CREATE PUBLICATION orders_even FOR TABLE orders WHERE (id % 2 = 0);
#   CREATE PUBLICATION orders_odd FOR TABLE orders WHERE (id % 2 <> 0);
settings:
  POSTGRES_URL: postgresql://walferry@postgres/shop
  KAFKA_BOOTSTRAP_SERVERS: kafka:9092
secretSettings:
  POSTGRES_PASSWORD: {name: walferry-postgres, key: password}
pipelines:
  even:
    settings: {PUBLICATIONS: orders_even}
  odd:
    settings: {PUBLICATIONS: orders_odd}
    resources:
      requests: {cpu: "1"}
