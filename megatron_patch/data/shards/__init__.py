"""Records to WebDataset shards with Energon metadata, and back."""
