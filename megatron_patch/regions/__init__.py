"""Region captioning: a text for each box of an image."""
