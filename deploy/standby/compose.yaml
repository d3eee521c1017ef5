# Two coordinators with PostgreSQL, and two workers, published on this machine's loopback only.
#   export FNMESH_TOKEN=$(openssl rand -hex 32) PGPASSWORD=$(openssl rand -hex 32)
#   docker compose -f deploy/standby/compose.yaml up --build
# Clients connect to 127.0.0.1:7420,127.0.0.1:7430. Add --profile monitoring before `up` for a Prometheus.

x-fnmesh: &fnmesh
  image: fnmesh:0.1.0
  environment: &environment
    FNMESH_TOKEN: ${FNMESH_TOKEN:?set FNMESH_TOKEN to a secret of your own}
  init: true # a container's first process would ignore SIGTERM
  restart: unless-stopped
  cap_drop: [ALL]

x-coordinator: &coordinator
  <<: *fnmesh
  environment:
    <<: *environment
    PGPASSWORD: &password ${PGPASSWORD:?set PGPASSWORD to a secret of your own}
  command:
    - serve
    - --workers=0
    - --listen=0.0.0.0:7420
    - --link-port=7421
    - --http=0.0.0.0:7422
    - --state=postgresql://fnmesh@database/fnmesh
  depends_on: [database]
  stop_grace_period: 40s # running calls get 25
  healthcheck: # not /readyz, since a standby is healthy
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7422/healthz')"]
    interval: 5s

services:
  database:
    image: postgres:18
    environment:
      POSTGRES_USER: fnmesh
      POSTGRES_PASSWORD: *password
    restart: unless-stopped
    volumes:
      - database:/var/lib/postgresql

  coordinator-0:
    <<: *coordinator
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    ports: [127.0.0.1:7420:7420, 127.0.0.1:7422:7422]

  coordinator-1:
    <<: *coordinator
    ports: [127.0.0.1:7430:7420, 127.0.0.1:7432:7422]

  worker-0:
    <<: *fnmesh
    command: [worker, "--join=coordinator-0:7420,coordinator-1:7420", --task=0, --memory=2GiB]

  worker-1:
    <<: *fnmesh
    command: [worker, "--join=coordinator-0:7420,coordinator-1:7420", --task=1, --memory=2GiB]

  prometheus:
    <<: *fnmesh
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    # It reads a token only from a file.
    entrypoint:
      - sh
      - -c
      - >-
        printenv FNMESH_TOKEN > /run/secrets/fnmesh_token &&
        exec prometheus --config.file=/etc/prometheus/standby.yml --storage.tsdb.path=/prometheus/data
    tmpfs: [/run/secrets:mode=1777]
    ports: [127.0.0.1:9090:9090]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - metrics:/prometheus

volumes:
  database:
  metrics:
