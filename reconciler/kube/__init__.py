"""Talks to API servers: credentials, discovery, requests, watches and Leases. Nothing here knows of Git."""
