"""Credentials, discovery, requests and watches. Knows nothing of Git."""
