"""What loaders and models agree on. Loader workers import this, so it must stay free of Megatron."""

IGNORED = -100  #: a target that has no loss
