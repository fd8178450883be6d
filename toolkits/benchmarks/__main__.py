"""Runs one benchmark. From the repository root: python -m toolkits.benchmarks NAME [--help]"""

import argparse
import importlib
import sys

from megatron_patch.errors import UserError

BENCHMARKS = ("loader", "step", "deltanet", "example", "preference", "balance", "conversion", "sharding", "job", "plan")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m toolkits.benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    name, argv = parser.parse_args(sys.argv[1:2]).name, sys.argv[2:]
    # Imported only now, since a benchmark may have to set its thread counts before torch loads.
    run = importlib.import_module(f"toolkits.benchmarks.{name}").main
    sys.argv = [f"{parser.prog} {name}", *argv]  # for the usage line
    try:
        run(argv)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
