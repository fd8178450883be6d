"""`generate`: answers to one prompt or to a dataset, and their scores."""
