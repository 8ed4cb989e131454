"""What providers mean by their replies: presets, verdict rules, resets and rate-limit headers."""
