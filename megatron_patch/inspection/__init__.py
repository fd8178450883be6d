"""What a model will see of a dataset: a summary, and a page of samples."""
