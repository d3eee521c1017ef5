# Scrapes a coordinator that was started with `--http 0.0.0.0:7422` and a token.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts know the mesh by this job's name.
  - job_name: fnmesh
    authorization:
      credentials_file: /run/secrets/fnmesh_token
    # For a mesh with TLS:
    # scheme: https
    # tls_config: {ca_file: /run/secrets/fnmesh_ca}
    static_configs:
      - targets: ["coordinator:7422"]
