"""The types that every layer shares, the documents that users write, and YAML. Nothing here does I/O."""
