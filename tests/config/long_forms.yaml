# The public interface in its long forms, with the defaults written out.
listen: 127.0.0.1:8787
state: ./tidegate.db

providers:
  openai:
    keys: ["${OPENAI_API_KEY}", "${OPENAI_API_KEY_2}"]
    limits: {concurrency: 50, usd: 5/day}
    models:
      gpt-5-mini:
        limits: {rpm: 500, tpm: 200000}
        price: {input: 0.25, cached_input: 0.025, output: 2.00}
  anthropic:
    limits: {tokens: [2000000/5h, 20000000/week]}
    headroom: 20%
  local:
    preset: ollama
    base_url: http://127.0.0.1:11434/v1
    dialect: openai
    models: {llama3.2: {context: 8192}}
    probe: models
    rules:
      - {status: 500, match: "GPU is busy", kind: throttled, wait: 20s}

routes:
  briefing:
    targets: [openai/gpt-5-mini, anthropic/claude-haiku-4-5, local/llama3.2]
    fallback_after: 30s
    buffer: false
  "gpt-*": {targets: ["openai/*"]}

retry: {attempts: 4, base: 1s, cap: 30s, jitter: full, max_wait: 4m}
hold: {enabled: true, evict_after: 30m, slack: 60s, max: 24h, recheck: 1h}
timeouts: {connect: 5s, first_token: 4m, idle: 4m, reply: 9m, total: 1h}

jobs:
  morning-briefing:
    route: briefing
    schedule: "0 9 * * *"
    timezone: Europe/Berlin
    priority: high
    needs: {tokens: 50000, requests: 20}
    limits: {usd: 2/day}
    max_wait: 20m
    stagger: 2m
    rerun: unstarted
    grace: 30s

clients:
  ci: {key: "${CI_KEY}", routes: [briefing], limits: {tpd: 1000000}}
  ops: {key: "${OPS_KEY}", admin: true}

notify: ["${SLACK_WEBHOOK}"]
