"""Load on a user's own configuration, or on any gateway on loopback."""
