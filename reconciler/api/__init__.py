"""Frozen types, the documents users write, and the YAML reader. No I/O."""
