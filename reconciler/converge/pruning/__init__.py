"""Removing what has left Git, and everything that can stop that."""
