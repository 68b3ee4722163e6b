"""What the real kubectl makes of a file. It contacts no server."""

import json
import os
import subprocess

HEADER = "apiVersion: v1\nkind: Probe\nmetadata: {name: probe}\n"
ENVELOPE = {"apiVersion": "v1", "kind": "Probe", "metadata": {"name": "probe"}}


def payloads(objects):
    """Each object without its envelope, in a form where 1, 1.0 and true all differ."""
    return [
        json.dumps({k: v for k, v in obj.items() if k not in ENVELOPE}, sort_keys=True) for obj in objects
    ]


def kubectl_reads(data):
    """The objects, or None if kubectl refuses the file. The test needs the `tools` fixture."""
    command = ["kubectl", "label", "--local", "--filename=-", "a=b", "--output=json"]
    env = {"KUBECONFIG": os.devnull, "PATH": os.environ["PATH"]}
    done = subprocess.run(command, input=data, capture_output=True, env=env)
    if done.returncode:
        return None
    listing = b"[" + done.stdout.replace(b"\n}\n{", b"\n},\n{") + b"]"
    # Go prints a large whole float without an exponent.
    return json.loads(listing, parse_int=lambda s: int(s) if -(2**63) <= int(s) < 2**63 else float(s))
