global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The rules and the dashboard need this job name, and a pipeline label that a leader and its standby share.
  - job_name: walferry
    static_configs:
      - targets: ["walferry:8080"]
        labels:
          pipeline: walferry
  # For each `walferry mirror --port`, add an entry such as:
  #   - targets: ["reports-mirror:8080"]
  #     labels: {pipeline: walferry, mirror: reports}
  - job_name: walferry-mirror
    static_configs: []
