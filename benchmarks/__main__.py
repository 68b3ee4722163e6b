import argparse
import compileall
import importlib
import os
import platform
import re
from pathlib import Path

import reconciler
from benchmarks.table import HEADER

NAMES = (
    "first-sync", "latency", "steady", "large-commit", "churn", "fleet", "large-fleet", "helm", "rollout",
    "placement", "interpret", "preview", "observe", "wide",
)  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Prints Markdown tables.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(NAMES)} (default: all)")
    parser.add_argument(
        "--apps", type=int, default=1000, help="scales every load (default: 1000, the full size)"
    )
    parser.add_argument("--write", type=Path, metavar="PAGE", help="also replace each table in this page")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")

    compileall.compile_dir(Path(reconciler.__file__).parent, quiet=1)  # As an installation does.
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    )
    for name in options.names or NAMES:
        lines = [HEADER]
        print(f"\n{name}\n\n{HEADER}", flush=True)
        for row in importlib.import_module(f"benchmarks.{name.replace('-', '_')}").run(options.apps):
            print(row, flush=True)
            lines.append(str(row))
        if options.write:
            _replace_table(options.write, name, "\n".join(lines))


def _replace_table(page: Path, name: str, table: str) -> None:
    """A table follows the comment `<!-- benchmark: NAME -->`."""
    marker = f"<!-- benchmark: {name} -->\n"
    text, found = re.subn(re.escape(marker) + r"(\|.*\n)*", lambda _: f"{marker}{table}\n", page.read_text())
    page.write_text(text if found else f"{text}\n{marker}{table}\n")


main()
