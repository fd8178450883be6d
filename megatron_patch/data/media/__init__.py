"""Decoding, resizing and cutting images and video into patches."""
