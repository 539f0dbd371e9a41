# TLS and SCRAM on both sides, failover between two database hosts, a standby and monitoring.
settings:
  POSTGRES_URL: >-
    host=postgres-1,postgres-2 dbname=shop user=walferry target_session_attrs=primary
    sslmode=verify-full sslrootcert=/etc/walferry/certificates/postgres/ca.crt
  PUBLICATIONS: walferry
  KAFKA_BOOTSTRAP_SERVERS: kafka-1:9093,kafka-2:9093,kafka-3:9093
  KAFKA_SECURITY_PROTOCOL: SASL_SSL
  KAFKA_SASL_MECHANISM: SCRAM-SHA-512
  KAFKA_SASL_USERNAME: walferry
  KAFKA_SSL_CA_LOCATION: /etc/walferry/certificates/kafka/ca.crt
  CREATE_TOPICS: false
  SNAPSHOT_ROWS_PER_SECOND: 1000000
  DRAIN_SECONDS: 45
secretSettings:
  POSTGRES_PASSWORD: {name: walferry-postgres, key: password}
  KAFKA_SASL_PASSWORD: {name: walferry-kafka, key: password}
certificates:
  postgres: {configMap: postgres-ca}
  kafka: {secret: kafka-ca}
standby:
  enabled: true
monitoring:
  podMonitor: {enabled: true, labels: {release: prometheus}}
  rules: {enabled: true, labels: {release: prometheus}}
  dashboard: {enabled: true}
