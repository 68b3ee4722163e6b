"""Real local control planes for the demo, tests and benchmarks."""
