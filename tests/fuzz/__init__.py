"""Coverage-guided fuzzing of the parsers that read what others write. Run it with `make fuzz`."""
