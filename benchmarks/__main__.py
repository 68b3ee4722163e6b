import argparse
import os
import platform

from benchmarks import first_sync, interpret, steady
from benchmarks.table import HEADER

BENCHMARKS = {"first-sync": first_sync.run, "steady": steady.run, "interpret": interpret.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints a Markdown table.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--apps", type=int, default=1000, help="bundles, of 4 objects each (default: 1000)")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{options.apps:,} bundles; {machine}, Python {platform.python_version()}\n\n{HEADER}", flush=True)
    for name in options.names or BENCHMARKS:
        for row in BENCHMARKS[name](options.apps):
            print(row, flush=True)


main()
