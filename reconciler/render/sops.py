"""Decrypts with the real sops, which gets the repository's own keys and nothing else."""

import asyncio
import base64
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from reconciler.api.config import SecretData
from reconciler.api.data import digest
from reconciler.api.errors import InputError, TransientError
from reconciler.render import pipes, sops_files
from reconciler.render.job import Access
from reconciler.render.scratch import slots
from reconciler.runtime import programs

_ARMOUR = re.compile(rb"(?s)-----BEGIN PGP PRIVATE KEY BLOCK-----(.*?)-----END")
_ARMOUR_LINE = re.compile(rb"(?m)^\s*([A-Za-z0-9+/]+={0,2})\s*$")  # Neither a header nor the checksum.
_NO_KEY_FITS = 128
_CHANGED = (24, 25, 51, 52)


class Keys:
    def __init__(self, access: Access) -> None:
        reference = access.repo.spec.decryption
        self.secret_name = reference.secret_name if reference else ""
        self._secret: SecretData = access.secrets.get(self.secret_name, {})

    @property
    def digest(self) -> str:
        """Part of a render's key, so that copying ciphertext does not earn another tenant's result."""
        return digest(self._texts(".agekey"), self._texts(".asc"))

    def require(self, path: str) -> None:
        if not self.secret_name:
            remedy = "set the GitRepo's spec.decryption.secretName to a Secret that holds its key"
        elif not (self._texts(".agekey") or self._texts(".asc")):
            remedy = f"give the workspace a Secret {self.secret_name!r} with a *.agekey or *.asc entry"
        else:
            return
        raise InputError(path, None, "the file is encrypted with SOPS, and there is no key", remedy=remedy)

    async def decrypt_all(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        return {path: await self.decrypt(data, path) for path, data in files.items()}

    async def decrypt(self, data: bytes, path: str) -> bytes:
        self.require(path)
        parts = await asyncio.to_thread(sops_files.parts, data, path)
        plain = [await self._run(part, path) if part.format else part.text.encode() for part in parts]
        return b"---\n".join(plain)

    async def _run(self, part: sops_files.Part, path: str) -> bytes:
        types = [f"--input-type={part.format}", f"--output-type={part.format}"]
        try:
            with tempfile.TemporaryDirectory(prefix="reconciler-sops-") as name:
                home = Path(name)  # It holds only pipes.
                async with slots(), pipes.serving({home / "secring.gpg": self._keyring()}):
                    done = await programs.run(
                        "sops",
                        [f"--config={os.devnull}", "--decrypt", *types, "/dev/stdin"],
                        cwd=home,
                        stdin=part.text.encode(),
                        env=self._environment(home),
                    )
        except OSError as error:
            raise TransientError(f"{path}: cannot run sops: {error.strerror}") from None
        if done.status:
            raise self._explain(done.status, path)
        return done.stdout

    def _environment(self, home: Path) -> dict[str, str]:
        identities = re.findall(r"AGE-SECRET-KEY-[-0-9A-Z]+", "\n".join(self._texts(".agekey")))
        # Without PATH sops finds no gpg and no age plugin, and reads the keyring itself.
        return {"PATH": "", "GNUPGHOME": str(home), "SOPS_AGE_KEY": "\n".join(identities)}

    def _keyring(self) -> bytes:
        blocks = _ARMOUR.findall("\n".join(self._texts(".asc")).encode())
        try:
            return b"".join(base64.b64decode(b"".join(_ARMOUR_LINE.findall(block))) for block in blocks)
        except ValueError:
            where, remedy = f"Secret {self.secret_name}", "use `gpg --export-secret-keys --armor`"
            raise InputError(where, None, "an *.asc entry is damaged", remedy=remedy) from None

    def _texts(self, suffix: str) -> list[str]:
        entries = sorted(entry for entry in self._secret.items() if entry[0].endswith(suffix))
        return [sops_files.clean(data, f"Secret {self.secret_name}, {name}") for name, data in entries]

    def _explain(self, status: int, path: str) -> InputError:
        """From the status alone, because sops quotes values in its messages."""
        if status == _NO_KEY_FITS:
            problem = f"no key in Secret {self.secret_name!r} decrypts this SOPS file"
            remedy = "encrypt it for one of them (only age, and PGP without a passphrase, are used)"
        elif status in _CHANGED:
            problem, remedy = "the file was changed after SOPS encrypted it", "edit it only with `sops edit`"
        else:
            problem, remedy = f"sops cannot read the file (status {status})", "try `sops decrypt` on it"
        return InputError(path, None, problem, remedy=remedy)
