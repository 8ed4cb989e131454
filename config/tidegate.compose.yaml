# yaml-language-server: $schema=tidegate.schema.json
# What the replicas in compose.yml read. They take up a change without a restart.
# The image sets the address to listen on, and compose.yml sets the state.

providers:
  openai:
  anthropic:

routes:
  briefing: [openai/gpt-5-mini, anthropic/claude-haiku-4-5]
  "gpt-*": ["openai/*"]
  "claude-*": ["anthropic/*"]

clients:
  ops: {key: "${TIDEGATE_KEY}", admin: true}
  agents: {key: "${AGENTS_KEY}"}
