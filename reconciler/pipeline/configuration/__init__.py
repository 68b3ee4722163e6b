"""Where configuration comes from, and what it declares."""
