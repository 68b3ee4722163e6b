"""The daemon's configuration: where it is read from, and what follows from it."""
