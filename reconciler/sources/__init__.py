"""Reads a Git remote, a folder or a chart repository as an immutable tree of files."""
