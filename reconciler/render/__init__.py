"""Turns a bundle's files and options into a release: raw YAML, Helm, kustomize and SOPS.

Start at `renderer.py`, which makes objects from files. `release.py` then checks and completes those objects.
"""
