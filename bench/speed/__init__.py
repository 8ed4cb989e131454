"""CPU, added latency and memory, side by side with a bare relay and other gateways."""
