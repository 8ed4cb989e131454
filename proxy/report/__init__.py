"""What the operator sees: logs, metrics and notices."""
