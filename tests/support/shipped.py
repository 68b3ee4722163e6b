"""Where the things that users install are."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/reconciler"
RELEASED = "64912ca"

# `make e2e` builds these.
IMAGE = "localhost/reconciler:0.1.0"
IMAGE_ARCHIVE = ROOT / "build/image.tar"
RELEASED_IMAGE_ARCHIVE = ROOT / f"build/image-{RELEASED}.tar"
