"""Benchmarks on real control planes. Each figure stands beside a baseline from the same run."""
