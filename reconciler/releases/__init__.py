"""Turns a commit's bundles into the release that each cluster is to get."""
