"""Decides which clusters get which bundle, and with which options."""
