"""`walferry tail`: a topic's latest records, for a person to read. It needs Kafka, and never PostgreSQL."""
