"""Placement decisions that need more than labels."""
