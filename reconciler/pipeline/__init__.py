"""The path from a source to a cluster, which every command shares."""
