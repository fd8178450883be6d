"""One folder per model family, over shared parts."""
