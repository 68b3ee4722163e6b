"""The commands that act on running controllers."""
