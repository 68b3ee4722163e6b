"""The in-memory stores that controllers read and write."""
