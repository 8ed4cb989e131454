"""Seeded scenarios: the same work sent straight to a provider and through a gateway."""
