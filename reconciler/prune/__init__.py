"""Removes the objects that have left Git, on positive evidence only."""
