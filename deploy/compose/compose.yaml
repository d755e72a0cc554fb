# A cluster on one machine. From the repository's root:
#
#   docker build -f deploy/Dockerfile -t tideload .
#   cd deploy/compose && ./setup && docker compose up --detach

name: tideload

x-tideload: &tideload
  image: ${TIDELOAD_IMAGE:-tideload}
  # The name is local. A registry's image of that name would be someone else's.
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Tokens travel unencrypted, on the project's own network and on the host's loopback.
x-client: &client
  TIDELOAD_SERVER: http://scheduler1:7433,http://scheduler2:7433
  TIDELOAD_PLAINTEXT: "true"

x-broker: &broker
  TIDELOAD_AMQP_URL: amqp://tideload:${RABBITMQ_PASSWORD:?run ./setup}@rabbitmq

x-scheduler: &scheduler
  <<: *tideload
  command: [scheduler]
  restart: unless-stopped
  environment:
    <<: *broker
    TIDELOAD_DATABASE_URL: postgres://tideload:${STORE_PASSWORD:?run ./setup}@postgres/tideload
    TIDELOAD_TOKEN: ${TIDELOAD_TOKEN:?run ./setup}
    TIDELOAD_LISTEN: 0.0.0.0:7433
    TIDELOAD_PLAINTEXT: "true"
  depends_on:
    postgres: { condition: service_healthy }
    rabbitmq: { condition: service_healthy }
  healthcheck: { test: [CMD, tideload-probe, "7433", /readyz], interval: 5s, start_period: 30s }

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./setup}
      STORE_PASSWORD: ${STORE_PASSWORD:?run ./setup}
      WAREHOUSE_PASSWORD: ${WAREHOUSE_PASSWORD:?run ./setup}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    # Over TCP, which is closed while the databases are being made.
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres], interval: 5s, start_period: 30s }

  rabbitmq:
    image: rabbitmq:4
    # Its data is kept under the host's name.
    hostname: rabbitmq
    restart: unless-stopped
    environment:
      RABBITMQ_DEFAULT_USER: tideload
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD:?run ./setup}
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    # Not rabbitmq-diagnostics: run by root at the first start, it can write a cookie that the server cannot read.
    healthcheck: { test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5672"], interval: 10s, start_period: 60s }

  scheduler1:
    <<: *scheduler
    ports: ["127.0.0.1:7433:7433"]

  scheduler2:
    <<: *scheduler
    ports: ["127.0.0.1:7434:7433"]

  # Makes the workers' token if the volume has none, applies the jobs, and ends.
  apply:
    <<: *tideload
    entrypoint: [sh, -ec]
    command:
      - |
        umask 077
        [ -s token ] || tideload tokens create "workers-$$(date +%s)" --role worker >token
        tideload apply /jobs/jobs.yaml
    environment:
      <<: *client
      TIDELOAD_TOKEN: ${TIDELOAD_TOKEN:?run ./setup}
    volumes:
      - worker-token:/var/lib/tideload
      - ./jobs.yaml:/jobs/jobs.yaml:ro
    depends_on:
      scheduler1: { condition: service_healthy }

  worker:
    <<: *tideload
    command: [worker]
    restart: unless-stopped
    deploy: { replicas: 2 }
    environment:
      <<: [*client, *broker]
      # Where it finds its token.
      TIDELOAD_DATA_DIR: /var/lib/tideload
      TIDELOAD_DRAIN: 20s
      TIDELOAD_METRICS_LISTEN: 0.0.0.0:7435
      TIDELOAD_SECRET_KEY: ${TIDELOAD_SECRET_KEY:?run ./setup}
      WAREHOUSE_PASSWORD: ${WAREHOUSE_PASSWORD:?run ./setup}
    stop_grace_period: 40s
    volumes:
      - worker-token:/var/lib/tideload:ro
      - ../../examples/quickstart/data:/exports:ro
      # Scratch space on the disk, one for each worker.
      - /tmp
    depends_on:
      apply: { condition: service_completed_successfully }
    healthcheck: { test: [CMD, tideload-probe, "7435", /healthz], interval: 10s }

volumes:
  postgres:
  rabbitmq:
  worker-token:
