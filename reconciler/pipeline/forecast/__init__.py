"""What a change would do to the fleet: the pipeline, offline, taken from one revision to another."""
