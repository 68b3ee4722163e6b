"""When each cluster may take a release: pauses, windows, partitions and soaks."""
