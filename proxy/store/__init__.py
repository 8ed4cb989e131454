"""Where records live. Stores apply the core's decisions atomically and make none."""
