"""Benchmarks against transformers and against the floor of each job."""
