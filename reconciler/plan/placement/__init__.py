"""Placement beyond Fleet's targets: rules, Deployers, replica division and KubeFed's objects."""
