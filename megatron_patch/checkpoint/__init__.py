"""Hugging Face files, Megatron distributed checkpoints and the mappings between them."""
