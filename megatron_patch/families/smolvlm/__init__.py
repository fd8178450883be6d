"""SmolVLM and SmolVLM2, which transformers calls idefics3 and smolvlm."""
