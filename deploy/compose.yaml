# A monitored pipeline to try on one machine. Its passwords are public and its ports are local.
#
#   docker compose -f deploy/compose.yaml up --build
#
# Grafana: http://localhost:3000    Prometheus: http://localhost:9090    Kafka: localhost:9092
# PostgreSQL: postgresql://postgres:postgres@localhost/shop
name: walferry

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: postgres
    volumes:
      - ./postgres/shop.sql:/docker-entrypoint-initdb.d/shop.sql:ro
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, which opens only after the scripts above have run.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      # One broker cannot hold the three replicas that these default to.
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]

  walferry:
    build: ..
    environment:
      WALFERRY_POSTGRES_URL: postgresql://walferry@postgres/shop
      WALFERRY_POSTGRES_PASSWORD: walferry
      WALFERRY_KAFKA_BOOTSTRAP_SERVERS: kafka:19092
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_started}
    ports: ["127.0.0.1:8080:8080"]
    read_only: true
    volumes: [/tmp] # on disk, since large transactions wait here
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/walferry.json
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/dashboards/walferry.json:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/walferry.yml:ro
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
    ports: ["127.0.0.1:3000:3000"]
