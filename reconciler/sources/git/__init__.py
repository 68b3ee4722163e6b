"""A Git remote, followed commit by commit."""
