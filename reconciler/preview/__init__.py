"""What would change: `diff`, `plan` and `validate`."""
