apiVersion: v2
name: walferry
description: Carries PostgreSQL's committed changes into Kafka, exactly once
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
keywords: [postgresql, kafka, cdc, replication]
