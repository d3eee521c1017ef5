# A coordinator and two workers, published on this machine's loopback only.
#   export FNMESH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
# Add --profile monitoring before `up` for a Prometheus.

x-fnmesh: &fnmesh
  image: fnmesh:0.1.0
  environment:
    FNMESH_TOKEN: ${FNMESH_TOKEN:?set FNMESH_TOKEN to a secret of your own}
  init: true # a container's first process would ignore SIGTERM
  restart: unless-stopped # with on-failure, it would stay down after a reboot
  cap_drop: [ALL]

services:
  coordinator:
    <<: *fnmesh
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - serve
      - --workers=0
      - --listen=0.0.0.0:7420
      - --link-port=7421
      - --http=0.0.0.0:7422
      - --call-port=7424
      - --state=/var/lib/fnmesh/state
    ports:
      - 127.0.0.1:7420:7420
      - 127.0.0.1:7422:7422
      - 127.0.0.1:7424:7424
    volumes:
      - state:/var/lib/fnmesh
    stop_grace_period: 40s # running calls get 25
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7422/readyz')"]
      interval: 5s
      start_period: 10m

  # Variables stay with a worker's number, so each worker has a fixed one.
  worker-0:
    <<: *fnmesh
    command: [worker, "--join=coordinator:7420", --task=0, --memory=2GiB]
    depends_on: [coordinator]

  worker-1:
    <<: *fnmesh
    command: [worker, "--join=coordinator:7420", --task=1, --memory=2GiB]
    depends_on: [coordinator]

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
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus/data
    tmpfs: [/run/secrets:mode=1777]
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus

volumes:
  state:
  metrics:
