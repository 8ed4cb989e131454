"""The APIs that the proxy understands, and translation between them. No I/O."""
