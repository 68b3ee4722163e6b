"""Runs Karmada's and Argo CD's scripts, in worker processes."""
