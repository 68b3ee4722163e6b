"""Bringing one object to what its manifest says."""
