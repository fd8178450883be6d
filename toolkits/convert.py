"""Converts a checkpoint between Hugging Face and Megatron. It takes the arguments of `megatron-patch convert`."""

import sys

from megatron_patch.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
