"""Reads the daemon's configuration, and derives what follows from it."""
