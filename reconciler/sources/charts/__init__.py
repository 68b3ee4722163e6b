"""Fetches Helm charts from repositories, registries, archives and Git."""
