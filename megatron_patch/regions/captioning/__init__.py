"""Masks and texts for the boxes and points of an image."""
