"""What a kind means: health, replicas, retained fields, dependencies and status."""
