# One pipeline, which creates its own publication.
settings:
  POSTGRES_URL: postgresql://walferry@postgres/shop
  KAFKA_BOOTSTRAP_SERVERS: kafka:9092
  TABLES: [public.customers, public.orders]
secretSettings:
  POSTGRES_PASSWORD: {name: walferry-postgres, key: password}
