"""Knows what a kind means: its health, replicas, retained fields, dependencies and status.

Callers ask `Interpreters`. It finds a rule among the user's (`declarative.py`, `lua/`) or in `shipped.py`.
"""
