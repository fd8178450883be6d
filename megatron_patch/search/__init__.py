"""Teaches a chat model to locate things, for guided visual search."""
