# yaml-language-server: $schema=tidegate.schema.json
# A small start: two providers, one route with a fallback, one job.
# Needs OPENAI_API_KEY and ANTHROPIC_API_KEY. Try it: tidegate check --config config/tidegate.yaml

providers:
  openai:
    limits: {usd: 5/day}
    models:
      gpt-5-mini:
        limits: {rpm: 500, tpm: 200k}
  anthropic:

routes:
  briefing: [openai/gpt-5-mini, anthropic/claude-haiku-4-5]
  "gpt-*": ["openai/*"]
  "claude-*": ["anthropic/*"]

jobs:
  morning-briefing:
    route: briefing
    schedule: "0 9 * * *"
    timezone: Europe/Berlin
    priority: high
    needs: {tokens: 50k, requests: 20}
