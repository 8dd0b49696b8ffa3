"""The gateway's TLS key: made at each start, vouched for by evidence, and never stored."""

import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from keyturn.memory_files import memory_file


class TlsIdentity:
    def __init__(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=keyturn appliance")
        certificate = (
            # The dates mean nothing, since the host owns the clock.
            x509.CertificateBuilder(
                issuer_name=name,
                subject_name=name,
                public_key=key.public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=datetime(2000, 1, 1, tzinfo=UTC),
                not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
            )
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(key, hashes.SHA256())
        )
        self.certificate = certificate.public_bytes(Encoding.DER)
        # OpenSSL wants a file name. This file exists in memory only.
        descriptor = memory_file()
        os.write(descriptor, certificate.public_bytes(Encoding.PEM))
        os.write(descriptor, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        self.file = f"/proc/self/fd/{descriptor}"

    @cached_property
    def context(self) -> ssl.SSLContext:
        """Made at first use, after gevent has patched `ssl`."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0  # keyturn's clients never resume a session
        context.load_cert_chain(self.file)
        context.sslsocket_class = _forgetting_errors(context.sslsocket_class)
        return context


def _forgetting_errors(socket_class: type[ssl.SSLSocket]) -> type[ssl.SSLSocket]:
    """Python leaves a broken connection's error in OpenSSL's queue, which all greenlets share.

    Every other connection would then fail as soon as it had to wait (CPython's gh-148594).
    """
    scratch = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def forgetting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            try:
                return method(*args, **options)
            except OSError:
                with suppress(ssl.SSLError):
                    scratch.set_ciphers("none")  # `ssl` empties the queue as it refuses this
                raise

        return call

    names = "do_handshake", "read", "send", "write", "unwrap"
    methods = {name: forgetting(getattr(socket_class, name)) for name in names}
    return type(socket_class.__name__, (socket_class,), methods)
