# The release `shop` began with minimal-values.yaml, and has gained a second pipeline.
# Its first pipeline keeps its name, its slot and its Deployment, and both write topics that start with `shop`.
settings:
  POSTGRES_URL: postgresql://walferry@postgres/shop
  KAFKA_BOOTSTRAP_SERVERS: kafka:9092
  TOPIC_PREFIX: shop
secretSettings:
  POSTGRES_PASSWORD: {name: walferry-postgres, key: password}
pipelines:
  main:
    original: true
    settings:
      TABLES: [public.customers, public.orders]
  clicks:
    settings:
      TABLES: [public.clicks]
