"""Using exported models."""
