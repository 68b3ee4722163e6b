"""Brings live objects to their manifests. It knows nothing of ledgers or Git."""
