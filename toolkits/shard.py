"""Annotation files to an Energon dataset: the same as `megatron-patch shard`."""

import sys

from megatron_patch.cli.main import main

if __name__ == "__main__":
    main(["shard", *sys.argv[1:]])
