"""Checks a commit's signature. dulwich's verifiers accept revoked keys, so we ask the real programs."""

import re
import tempfile
from pathlib import Path

from reconciler.api.config import SecretData
from reconciler.api.errors import ReconcilerError
from reconciler.runtime import programs
from reconciler.sources.git.credentials import text
from reconciler.sources.git.store import Commit

_SECONDS = 20
_SIGNATURE = re.compile(rb"^gpgsig(-sha256)? (.*\n(?: .*\n)*)", re.MULTILINE)
_GPG_VERDICTS = {
    "REVKEYSIG": "is signed by a revoked key",
    "EXPKEYSIG": "is signed by an expired key",
    "EXPSIG": "has an expired signature",
    "BADSIG": "does not match its signature",
    "ERRSIG": "is signed by an unknown key",
}


async def verify(commit: Commit, trusted: SecretData) -> None:
    """Raises unless a key that is valid now signed the commit. A commit's own date can be forged."""
    payload, signature = _split(commit.raw)
    with tempfile.TemporaryDirectory(prefix="reconciler-verify-") as name:
        folder = Path(name)
        (folder / "signature").write_bytes(signature)
        if signature.startswith(b"-----BEGIN SSH SIGNATURE-----"):
            problem = await _check_ssh(folder, payload, trusted)
        elif signature.startswith(b"-----BEGIN PGP "):
            problem = await _check_gpg(folder, payload, trusted)
        else:
            problem = "has a signature that is neither SSH nor GPG" if signature else "is not signed"
    if problem:
        raise ReconcilerError(
            f"commit {commit.id[:12]} {problem}; push a commit signed by a key in the Secret of spec.verify"
        )


def _split(raw: bytes) -> tuple[bytes, bytes]:
    """Splits a commit into what was signed, and the signature."""
    headers, gap, message = raw.partition(b"\n\n")
    headers += gap[:1]
    signature = b"".join(found[2] for found in _SIGNATURE.finditer(headers) if not found[1])
    return _SIGNATURE.sub(b"", headers) + gap[1:] + message, signature.replace(b"\n ", b"\n")


async def _check_ssh(folder: Path, payload: bytes, trusted: SecretData) -> str | None:
    async def keygen(*arguments: str) -> programs.Finished:
        files = ("-f", "allowed_signers", "-s", "signature")
        return await programs.run(
            "ssh-keygen", [*arguments, *files], cwd=folder, stdin=payload, seconds=_SECONDS
        )

    for name in ("allowed_signers", "revoked_keys"):
        saved = trusted.get(name, b"")
        (folder / name).write_bytes(saved if saved.startswith(b"SSHKRL") else text(saved).encode() + b"\n")
    found = await keygen("-Y", "find-principals")
    if found.status != 0:
        return "is signed by an unknown or expired key"
    for principal in found.stdout.decode(errors="replace").splitlines():
        checked = await keygen("-Y", "verify", "-n", "git", "-r", "revoked_keys", "-I", principal)
        if checked.status == 0:
            return None
    return "is signed by a revoked key, or does not match its signature"


async def _check_gpg(folder: Path, payload: bytes, trusted: SecretData) -> str | None:
    async def gpg(*arguments: str, stdin: bytes) -> programs.Finished:
        alone = ("--homedir", str(folder), "--batch", "--no-autostart", "--no-auto-key-retrieve")
        return await programs.run("gpg", [*alone, *arguments], cwd=folder, stdin=stdin, seconds=_SECONDS)

    # gpg writes a revocation certificate with a colon before it, and it must come after its key.
    keys = {name: text(saved).replace(":-----BEGIN", "-----BEGIN") for name, saved in trusted.items()}
    waiting = [name for name in sorted(keys) if name.endswith(".asc")]
    for _ in range(2):  # The second round is for a revocation that sorts before its key.
        waiting = [name for name in waiting if (await gpg("--import", stdin=keys[name].encode())).status]
    if waiting:  # It may be a revocation, so going on without it would not be safe.
        raise ReconcilerError(f"gpg cannot import {waiting[0]!r}; fill it from `gpg --export --armor`")
    checked = await gpg("--status-fd", "1", "--verify", "signature", "-", stdin=payload)
    said = re.findall(r"^\[GNUPG:\] (\w+)", checked.stdout.decode(errors="replace"), re.MULTILINE)
    problem = next((words for verdict, words in _GPG_VERDICTS.items() if verdict in said), None)
    good = checked.status == 0 and said.count("GOODSIG") == 1 and "VALIDSIG" in said
    return problem or (None if good else "has a signature that gpg cannot check")
