"""Annotation dialects to records."""
