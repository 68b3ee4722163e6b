"""Follows a Git remote, commit by commit. Start at `source`."""
