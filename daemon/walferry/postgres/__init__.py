"""The PostgreSQL side: what is published, how to read it, and whether the server is fit for it."""
