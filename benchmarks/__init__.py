"""Benchmarks: speed beside peers, and learning runs."""
