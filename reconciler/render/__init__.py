"""A tree and options in, manifests out."""
