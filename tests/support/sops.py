"""Encrypts files with the real sops and a new age key."""

import re
import subprocess

from reconciler.api.yaml_writer import write_documents
from tests.support.git_servers import program

ONLY_DATA = "--encrypted-regex=^(data|stringData)$"


class Sops:
    def __init__(self, folder):
        self.key_file = folder / "age.key"
        subprocess.run([program("age-keygen", "age"), "-o", self.key_file], check=True, capture_output=True)
        self._recipient = re.search(r"age1\w+", self.key_file.read_text())[0]

    def encrypt(self, content, *flags, format="yaml"):
        """`content` is text or one document."""
        text = content if isinstance(content, str) else write_documents([content])
        types = [f"--input-type={format}", f"--output-type={format}"]
        command = ["sops", "--encrypt", f"--age={self._recipient}", *types, *flags, "/dev/stdin"]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
