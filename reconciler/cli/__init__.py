"""Arguments and output. No logic of its own."""
