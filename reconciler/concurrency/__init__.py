"""Tasks with an owner, workers that are woken, and delays between attempts."""
