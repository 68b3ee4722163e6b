"""Builds TLS contexts that accept the certificates that kubectl, helm and Git accept."""

import contextlib
import re
import ssl
import tempfile
from functools import lru_cache

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


class NoCertificate(ValueError):
    """The text that was given as the trusted authorities holds no certificate."""


@lru_cache(maxsize=16384)
def context(
    authorities: bytes = b"",
    *,
    system_roots: bool = True,
    verify: bool = True,
    certificate: bytes = b"",
    key: bytes = b"",
) -> ssl.SSLContext:
    """Builds a client's context. The authorities, and the client's certificate and key, are PEM text.

    Contexts are cached because loading the system's roots is slow, and because connections are pooled by
    context: only a changed certificate needs new ones.
    """
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # OpenSSL otherwise demands that a chain end in a self-signed root, so it refuses a trusted intermediate.
    made.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if verify:
        if authorities:
            _trust(made, authorities)
        if system_roots:
            made.load_default_certs()
    else:
        made.check_hostname = False
        made.verify_mode = ssl.CERT_NONE
    if certificate:
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # OpenSSL takes a key only from a file.
            file.write(certificate + b"\n" + key)
            # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
            made.load_cert_chain(file.name, password=b"")
    return made


def _trust(made: ssl.SSLContext, authorities: bytes) -> None:
    """Adds the authorities. As in Go, comments, keys and damaged certificates are passed over."""
    for block in _CERTIFICATE.findall(authorities):
        with contextlib.suppress(ssl.SSLError):
            made.load_verify_locations(cadata=block.decode())
    if not made.cert_store_stats()["x509"]:
        raise NoCertificate
