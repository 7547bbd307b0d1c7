# One API and a worker on each of two GPUs. For another GPU, copy a worker and change its device id.
#   MUTOSCOPE_API_KEY=... POSTGRES_PASSWORD=... docker compose up --build
x-mutoscope: &mutoscope
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 3630s # a worker finishes its job first. An idle one, and the API, stop at once
  environment:
    MUTOSCOPE_MODEL: ${MUTOSCOPE_MODEL:-wan2.2-5b}
    MUTOSCOPE_API_KEY: ${MUTOSCOPE_API_KEY:?choose an API key}
    MUTOSCOPE_BROKER_URL: redis://redis:6379/0
    MUTOSCOPE_DATABASE_URL: postgresql://mutoscope@postgres/mutoscope
    MUTOSCOPE_ADVERTISE_URL: http://api:8000
    MUTOSCOPE_DRAIN_SECONDS: 3600
    MUTOSCOPE_WEBHOOK_HOSTS: ${MUTOSCOPE_WEBHOOK_HOSTS:-}
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a database password}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [data:/data, models:/models]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }

services:
  api:
    <<: *mutoscope
    command: api
    ports: ["8000:8000"]
  gpu-0:
    <<: *mutoscope
    command: worker
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }] } } }
  gpu-1:
    <<: *mutoscope
    command: worker
    deploy: { resources: { reservations: { devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }] } } }
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds only wake-ups
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mutoscope
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a database password}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1, -U, mutoscope], interval: 2s, retries: 30 }

volumes:
  data:
  models:
  database:
