"""A plain folder, as it is on disk."""
