"""Every scenario, by name."""

from bench.scenarios import fault_suite, herds, replicas, walls

SCENARIOS = herds.SCENARIOS | walls.SCENARIOS | fault_suite.SCENARIOS | replicas.SCENARIOS
