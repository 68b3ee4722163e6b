"""Turns a Flux repository into bundles: one for the entry folder, each Kustomization and each HelmRelease.

`scan.py` is the way in. `expansion.py` follows the objects from parent to child, with `build.py` for a
Kustomization's objects, `sources.py` for its files and `catalog.py` for what it refers to. `bundles.py` then
translates each object's fields into a bundle's options.
"""
