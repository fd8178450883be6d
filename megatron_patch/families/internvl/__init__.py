"""InternVL, in both checkpoint formats."""
