"""Translates a Debezium connector's configuration into walferry's settings, for `import-debezium`.

`files` reads the configuration, and `translation` runs the translators in the other modules. Each takes its
options from an `options.Options`, and puts settings into an `options.EnvFile`.
"""
