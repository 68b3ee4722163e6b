"""Content-addressed blobs on disk, and their collection."""
