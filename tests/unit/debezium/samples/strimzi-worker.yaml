apiVersion: kafka.strimzi.io/v1beta2
kind: KafkaConnect
metadata:
  name: fleet-connect
spec:
  bootstrapServers: fleet-kafka-bootstrap:9093
  tls:
    trustedCertificates:
      - secretName: fleet-cluster-ca-cert
        certificate: ca.crt
  authentication:
    type: scram-sha-512
    username: fleet-connect
    passwordSecret:
      secretName: fleet-connect
      password: password
  config:
    group.id: fleet-connect
    key.converter: org.apache.kafka.connect.storage.StringConverter
    value.converter: org.apache.kafka.connect.json.JsonConverter
    value.converter.schemas.enable: false
