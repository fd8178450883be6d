"""Trains a region captioner. It takes the arguments of `megatron-patch train`, and joins torchrun's ranks."""

import sys

from megatron_patch.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
