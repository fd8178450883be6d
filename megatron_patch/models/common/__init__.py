"""Parts that any family can use."""
