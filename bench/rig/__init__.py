"""What every measurement is made with: child processes, gateways, SDK callers and a load generator."""
