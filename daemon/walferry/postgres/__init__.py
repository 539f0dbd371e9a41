"""The PostgreSQL side: what is published, how to read it, and whether the server is fit for it.

- Talking to the server: `connections`, `failures`, `server` and `visibility`.
- What is published: `catalog`, which is put together from `definitions`, `types` and `traces`.
- Reading rows: `scanning` for whole tables, and `lookup` for rows by their keys.
- Checks: `server_checks` and `table_checks`.
- Preparing a database: `publishable`, `setup_plan` and `setup_script`.
"""
