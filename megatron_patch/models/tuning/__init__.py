"""What a run changes in a model: adapters, new tokens, and which parts train at what rate."""
