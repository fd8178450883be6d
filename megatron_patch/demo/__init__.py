"""Synthetic tasks and tiny models, for a run that needs no download."""
