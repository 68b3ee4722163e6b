"""Renders Helm charts with the real helm."""
