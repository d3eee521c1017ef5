# Scrapes two coordinators that share a database. `prometheus.yml` shows the settings for TLS.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml
  - standby_alerts.yml

scrape_configs:
  - job_name: fnmesh
    authorization:
      credentials_file: /run/secrets/fnmesh_token
    static_configs:
      - targets: ["coordinator-0:7422", "coordinator-1:7422"]
