"""Supervised chat over text, images and video."""
