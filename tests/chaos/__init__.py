"""A seeded run of faults against the daemon, a real API server and a real repository."""
