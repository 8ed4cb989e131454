"""Tidegate: an outbound LLM rate-limit proxy for scheduled agents."""
