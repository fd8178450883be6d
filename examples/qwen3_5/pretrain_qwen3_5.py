"""Trains Qwen3.5. It takes the arguments of `megatron-patch train`, and joins the ranks that torchrun starts."""

import sys

from megatron_patch.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
