"""Metrics and logs, which every layer may report to."""
