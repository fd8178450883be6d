"""Language models: a config and a mapping each, over one Megatron decoder."""
