"""The holder of a token, and the checks that every way into the mesh makes of it."""

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from grpc import StatusCode

from fnmesh_protos.errors import Error
from fnmesh_protos.transport import rpc
from fnmesh_server.auth import audit


class Permission(enum.Flag):
    """What a request may need. Each has the name of the least role that gives it."""

    CALL = enum.auto()
    WRITE = enum.auto()
    ADMIN = enum.auto()
    WORKER = enum.auto()


EVERYTHING = ~Permission(0)


class RevokedError(Exception):
    """A token was revoked or changed while a request that had shown it was in progress."""


@dataclass(eq=False)
class Caller:
    name: str = ""  # empty for FNMESH_TOKEN
    role: str = ""
    permissions: Permission = EVERYTHING
    namespaces: frozenset[str] | None = None  # None for all of them
    is_revoked: bool = False
    on_revoke: set[Callable[[], None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.may_write = Permission.WRITE in self.permissions

    def sees(self, namespace: str) -> bool:
        return self.namespaces is None or namespace in self.namespaces

    def require(self, needed: Permission, action: str, namespace: str = "") -> None:
        """Refuses a caller that has none of the needed permissions."""
        if not needed & self.permissions:
            roles = " or ".join(str(one.name).lower() for one in needed)
            raise self.refusal(action, namespace, f"has the role {self.role}, and {action} needs {roles}")

    def require_namespace(self, namespace: str, action: str) -> None:
        if self.namespaces is not None and namespace not in self.namespaces:
            own = ", ".join(map(repr, sorted(self.namespaces)))
            raise self.refusal(action, namespace, f"is not for the namespace {namespace!r}, only for {own}")

    def require_every_namespace(self, action: str) -> None:
        if self.namespaces is not None:
            raise self.refusal(action, "", f"is only for some namespaces, and {action} concerns all of them")

    def refusal(self, action: str, namespace: str, problem: str) -> Error:
        """Logs a refusal, and returns its error. `problem` says what is wrong with the token."""
        message = f"the token {label(self.name)!r} {problem}; ask the mesh's operator for another"
        return self.refused(action, namespace, Error(StatusCode.PERMISSION_DENIED, message))

    def refused(self, action: str, namespace: str, error: Error) -> Error:
        if self is not ANYONE:
            log_refusal(self.name, action, namespace, error)
        return error

    def changed(self, action: str, namespace: str = "", subject: str = "") -> None:
        if self is not ANYONE:
            log_change(self.name, action, namespace, subject)

    def client(self, client_id: str) -> str:
        """Returns the name under which one of its clients holds remote tensors."""
        return client_id if self is ANYONE else f"{self.name}/{client_id}"

    def owns_client(self, client: str) -> bool:
        return client.startswith(self.client(""))

    def revoke(self) -> None:
        self.is_revoked = True
        for stop in list(self.on_revoke):
            stop()

    @contextlib.asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        """Cancels the block, and raises `RevokedError`, if the token is revoked meanwhile."""
        if self.is_revoked:
            raise RevokedError
        timeout = asyncio.timeout(None)

        def stop() -> None:
            timeout.reschedule(0)

        try:
            async with timeout:
                self.on_revoke.add(stop)
                yield
        except TimeoutError:
            if timeout.expired():
                raise RevokedError from None
            raise
        finally:
            self.on_revoke.discard(stop)


# Whoever gets into a mesh that has no file of tokens. Nothing is checked or logged for it.
ANYONE = Caller()
# The sender of the request that the current task serves.
CALLER: ContextVar[Caller] = ContextVar("caller", default=ANYONE)


def label(name: str) -> str:
    return name or rpc.TOKEN_VARIABLE


def log_change(token: str, action: str, namespace: str, subject: str) -> None:
    audit.record("changed", token=label(token), action=action, namespace=namespace, subject=subject)


def log_refusal(token: str, action: str, namespace: str, error: Error) -> None:
    fields = {"action": action, "namespace": namespace, "code": error.code.name, "error": error.message}
    audit.record("refused", token=label(token), **fields)
