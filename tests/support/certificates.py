"""A chain of certificates with an intermediate authority."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Chain:
    """`root` signs `intermediate`, which signs `leaf` for an address and for `server.invalid`. All are PEM."""

    def __init__(self, folder, address="127.0.0.1"):
        keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("root", "intermediate", "leaf")}

        def sign(subject, issuer, extension):
            now = datetime.now(UTC)
            builder = x509.CertificateBuilder(
                issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer}"),
                subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
                public_key=keys[subject].public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=now - timedelta(hours=1),
                not_valid_after=now + timedelta(days=1),
            )
            signed = builder.add_extension(extension, critical=False).sign(keys[issuer], hashes.SHA256())
            return signed.public_bytes(serialization.Encoding.PEM)

        authority = x509.BasicConstraints(ca=True, path_length=None)
        hosts = [x509.DNSName("server.invalid"), x509.IPAddress(ipaddress.ip_address(address))]
        self.root = sign("root", "root", authority)
        self.intermediate = sign("intermediate", "root", authority)
        self.leaf = sign("leaf", "intermediate", x509.SubjectAlternativeName(hosts))

        folder.mkdir(parents=True)
        self.certificate_file = folder / "chain.pem"
        self.certificate_file.write_bytes(self.leaf + self.intermediate)
        self.key_file = folder / "key.pem"
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
        self.key_file.write_bytes(keys["leaf"].private_bytes(*form, serialization.NoEncryption()))

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate_file, self.key_file)
        return context
