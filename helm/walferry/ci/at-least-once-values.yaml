# For a cluster without transactions: one pod, which an update stops before it starts the next.
settings:
  KAFKA_BOOTSTRAP_SERVERS: kafka:9092
  DELIVERY: at-least-once
secretSettings:
  POSTGRES_URL: {name: shop-app, key: uri}
