"""Checks an object against an OpenAPI schema, and refuses only what an API server would refuse in an apply."""
