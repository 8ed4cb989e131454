"""Load tests for Tidegate, against simulated providers on loopback."""
