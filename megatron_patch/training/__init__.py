"""The training loop and what it drives. Nothing here names a family or a task."""
