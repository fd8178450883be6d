"""Datasets on disk, opened for reading by index."""
