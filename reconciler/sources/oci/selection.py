"""Turns the ways to select an artifact into a Reference."""

import re
from dataclasses import replace

from reconciler.api.errors import InputError, ReconcilerError
from reconciler.sources import urls
from reconciler.sources.charts.reference import Reference, parse_oci
from reconciler.sources.semver import is_range

_DIGEST = re.compile(r"(sha256:)?[0-9a-f]{64}")


def select(url: str, *, tag: str = "", digest: str = "", semver: str = "") -> Reference:
    """Takes the digest, else the range, else the tag, else what the URL ends in, else the tag `latest`."""
    try:
        reference = parse_oci(url, "", "")
    except InputError:
        raise ReconcilerError(
            f"{urls.redact(url)} is not an OCI reference; write oci://host/path, with the path in lower case"
        ) from None
    if digest:
        if not _DIGEST.fullmatch(digest):
            raise ReconcilerError(f"{digest[:80]!r} is not a digest; write sha256: and 64 hex digits")
        return replace(reference, choice="tag", version="", sha256=digest.removeprefix("sha256:"))
    if semver:
        return replace(reference, choice="range", version=semver, sha256="")
    if tag:
        return replace(reference, choice="tag", version=tag, sha256="")
    return replace(reference, choice="tag")


def select_revision(url: str, revision: str) -> Reference:
    """Tells from its form whether a revision is a digest, a range or a tag."""
    if revision.startswith("sha256:") or _DIGEST.fullmatch(revision):
        return select(url, digest=revision)
    return select(url, semver=revision) if is_range(revision) else select(url, tag=revision)
