"""Guided search for small things in large images, and questions answered with what it finds."""
