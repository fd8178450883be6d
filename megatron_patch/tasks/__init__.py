"""What is learnt: each task owns its samples, batch and loss."""
