"""The files with which a process takes part in TLS."""

import ssl
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import grpc

from fnmesh_protos.errors import invalid


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files.

    `ca` is the authority to trust; without it, the system's. `cert` and `key` are this process's own
    identity, which a client needs only if the server asks for one.
    """

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise invalid("TLS needs both a certificate and its key, or neither")

    def channel_credentials(self) -> grpc.ChannelCredentials:
        self.client_context()  # gRPC would only say that the server is unavailable
        return grpc.ssl_channel_credentials(_read(self.ca), _read(self.key), _read(self.cert))

    def server_credentials(self, *, mutual: bool) -> grpc.ServerCredentials:
        identity = (_read(self.key) or b"", _read(self.cert) or b"")
        return grpc.ssl_server_credentials([identity], _read(self.ca) if mutual else None, mutual)

    def client_context(self) -> ssl.SSLContext:
        return self._context(ssl.Purpose.SERVER_AUTH)

    def link_contexts(self, *, mutual: bool) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        """Returns the contexts for accepting links and for making them.

        With no `ca`, a process trusts its own certificate.
        """
        if self.cert is None:
            raise invalid("with TLS, a worker needs --tls-cert and --tls-key, since others connect to it")
        trusting = TLS(self.ca or self.cert, self.cert, self.key)
        server = trusting._context(ssl.Purpose.CLIENT_AUTH)
        server.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
        return server, trusting.context_for_workers()

    def context_for_workers(self) -> ssl.SSLContext:
        """Workers come and go at addresses that no certificate lists, so only the word of `ca` counts."""
        assert self.ca is not None
        context = self.client_context()
        context.check_hostname = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    def _context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca)
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key)
        except OSError as error:
            files = ", ".join(str(path) for path in (self.ca, self.cert, self.key) if path)
            raise invalid(
                f"cannot use the TLS files {files}: {error}; give PEM files whose key matches"
            ) from None
        return context


def _read(path: str | PathLike[str] | None) -> bytes | None:
    return None if path is None else Path(path).read_bytes()
