"""Shows what would change, for the commands `diff`, `plan` and `validate`."""
