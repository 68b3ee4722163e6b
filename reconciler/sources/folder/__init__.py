"""Follows a plain folder, as it is on disk."""
