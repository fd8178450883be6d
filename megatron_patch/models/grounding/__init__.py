"""Boxes and points as the text that each family was trained on, and back."""
