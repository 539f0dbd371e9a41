"""The Kafka side: the producer, topics, the checkpoint, requests and the schema registry."""
