"""Implements the commands that act on running controllers."""
