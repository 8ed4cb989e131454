# Two replicas that share one quota through Redis. They read tidegate.compose.yaml.
#   export TIDEGATE_KEY=$(openssl rand -hex 24) AGENTS_KEY=$(openssl rand -hex 24)
#   export OPENAI_API_KEY=... ANTHROPIC_API_KEY=...
#   docker compose -f config/compose.yml up --build --wait
# From the host they are at 127.0.0.1:8787 and :8788. In a container, http://tidegate:8787 names both.
name: tidegate

x-replica: &replica
  build: ..
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
  environment:
    TIDEGATE_CONFIG: /etc/tidegate/tidegate.compose.yaml
    TIDEGATE_STATE: redis://redis:6379/0
    TIDEGATE_KEY: ${TIDEGATE_KEY:?set it to a long random secret for the admin}
    AGENTS_KEY: ${AGENTS_KEY:?set it to another secret, which agents give as their API key}
    # With no value, each comes from your shell.
    OPENAI_API_KEY:
    ANTHROPIC_API_KEY:
  # The folder, since a file mounted alone goes stale when an editor replaces it.
  volumes: [".:/etc/tidegate:ro"]
  networks:
    default: {aliases: [tidegate]}
    state:
  stop_grace_period: 40s  # longer than bounds.drain
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  replica-1:
    <<: *replica
    ports: ["127.0.0.1:8787:8787"]
  replica-2:
    <<: *replica
    ports: ["127.0.0.1:8788:8787"]
  redis:
    image: docker.io/library/redis:8-alpine
    command: [redis-server, --appendonly, "yes"]  # holds and spend outlive a restart
    restart: unless-stopped
    volumes: ["redis:/data"]
    networks: [state]
    healthcheck: {test: [CMD, redis-cli, ping], interval: 2s, retries: 15}

networks:
  # Redis has no password, so only the replicas may join it here.
  state: {internal: true}

volumes:
  redis:
