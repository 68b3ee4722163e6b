"""Several processes as one: standbys, shards and pull mode. They meet only in objects of a home cluster."""
