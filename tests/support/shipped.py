"""Where the things that users install are."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/reconciler"
RELEASED = "64912ca"

# `make e2e` builds these.
IMAGE = "localhost/reconciler:0.1.0"
IMAGE_ARCHIVE = ROOT / "build/image.tar"
RELEASED_IMAGE = f"localhost/reconciler:{RELEASED}"
RELEASED_IMAGE_ARCHIVE = ROOT / f"build/image-{RELEASED}.tar"


def released_chart(folder):
    """Writes the released chart below `folder`, and returns its path."""
    files = subprocess.run(["git", "archive", RELEASED, "charts"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "--extract"], cwd=folder, input=files.stdout, check=True)
    return folder / "charts/reconciler"
