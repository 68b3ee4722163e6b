"""`python -m tests.fuzz [TARGET ...] --seconds N` fuzzes each target in turn, and stops at the first finding."""

import argparse
import hashlib
import subprocess
import sys
from pathlib import Path

from tests.fuzz import targets


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument(
        "names", nargs="*", metavar="TARGET", help=f"{', '.join(targets.NAMES)}; by default all"
    )
    parser.add_argument("--seconds", type=int, default=180, help="for each target")
    parser.add_argument(
        "--folder", type=Path, default=Path(".fuzz"), help="keeps the corpus and the findings"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(targets.NAMES):
        parser.error(f"there is no target {min(unknown)}")
    if len(arguments.names) == 1:
        fuzz(arguments.names[0], arguments.seconds, arguments.folder)
        return
    for name in arguments.names or targets.NAMES:  # libFuzzer ends its process, so each target needs its own.
        options = [f"--seconds={arguments.seconds}", f"--folder={arguments.folder}"]
        if status := subprocess.call([sys.executable, "-m", "tests.fuzz", name, *options]):
            sys.exit(status)


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["reconciler"]):
        target = targets.load(name)
    corpus = folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    flags = [
        f"-max_total_time={seconds}",
        f"-artifact_prefix={folder}/{name}-",
        "-timeout=10",
        "-rss_limit_mb=1024",
        "-print_final_stats=1",
    ]
    if tokens := getattr(target, "TOKENS", ()):
        dictionary = folder / f"{name}.dict"
        escaped = ("".join(f"\\x{byte:02x}" for byte in token) for token in tokens)
        dictionary.write_text("".join(f'"{token}"\n' for token in escaped))
        flags.append(f"-dict={dictionary}")
    atheris.Setup([sys.argv[0], *flags, str(corpus)], target.run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
