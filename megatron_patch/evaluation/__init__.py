"""`evaluate`: a model's loss and scores on a dataset, and several models side by side."""
