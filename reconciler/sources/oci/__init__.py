"""OCI artifacts as sources."""
