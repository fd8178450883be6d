"""Comparing our model with transformers, in any layout."""
