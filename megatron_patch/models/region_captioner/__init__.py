"""Segment and Caption Anything: a small mixer between SAM and a causal language model."""
