"""Runs the real kustomize on a copy of exactly the files that a kustomization names."""
