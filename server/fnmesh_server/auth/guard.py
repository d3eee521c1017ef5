"""Finds the caller that a token stands for. gRPC, REST and the status page all ask here."""

import base64
import contextlib
import hmac
import logging
import os
from collections.abc import Callable
from pathlib import Path

from grpc import StatusCode

from fnmesh_protos import policy
from fnmesh_protos.errors import Error, invalid
from fnmesh_protos.policy import EVERY_NAMESPACE, Role
from fnmesh_protos.transport import rpc
from fnmesh_protos.v1.policy_pb2 import Policy, Token
from fnmesh_server.auth import audit
from fnmesh_server.auth.callers import ANYONE, EVERYTHING, Caller, Permission, label
from fnmesh_server.auth.quotas import Quotas

log = logging.getLogger(__name__)

_PERMISSIONS: dict[str, Permission] = {
    Role.CALL: Permission.CALL,
    Role.WRITE: Permission.CALL | Permission.WRITE,
    Role.ADMIN: Permission.CALL | Permission.WRITE | Permission.ADMIN,
    Role.WORKER: Permission.WORKER,
    "": EVERYTHING,  # FNMESH_TOKEN
}
# No token in a file can have this name.
_OWN_FRONT_ENDS = "(front end)"


class Guard:
    """Knows FNMESH_TOKEN alone until it is given a policy, and from then on the tokens of that."""

    def __init__(self, token: str) -> None:
        rpc.credentials(token)  # it refuses one that no client could send
        self.policy: Policy | None = None
        self.quotas = Quotas()
        self.on_change: Callable[[], None] = lambda: None
        self._token = token.encode()
        self._known: dict[str, tuple[Token, Caller]] = {}  # by hash
        self._by_name: dict[str, Caller] = {}
        self._revoked: dict[str, str] = {}  # the names, by hash

    @property
    def needs_token(self) -> bool:
        return bool(self._token) or self.policy is not None

    @property
    def own_token(self) -> str:
        """The token for the front ends that this process starts."""
        return self._token.decode()

    def refresh(self) -> None:
        """Looks for a newer policy. One that is only ever given its policy has nowhere to look."""

    def identify(self, authorization: str, action: str) -> Caller:
        """Returns the holder of the token in a header, or raises UNAUTHENTICATED."""
        token = _token_in(authorization)
        if self.policy is None:
            if self._token and not hmac.compare_digest(token, self._token):
                raise _unauthenticated(token)
            return ANYONE
        # The time that a look-up takes tells of the hash, and nothing of the token.
        if (digest := policy.digest(token)) not in self._known:
            self.refresh()  # so that a token works as soon as it has been made
        if (found := self._known.get(digest)) is not None:
            return found[1]
        name = self._revoked.get(digest)
        error = _unauthenticated(token) if name is None else _revoked(name)
        audit.record(
            "refused", token="" if name is None else label(name), action=action, code=error.code.name
        )
        raise error

    def named(self, name: str) -> Caller:
        """Returns the caller for whom a front end speaks."""
        if self.policy is None:
            return ANYONE
        if name not in self._by_name:
            raise _revoked(name)
        return self._by_name[name]

    def apply(self, given: Policy | None) -> None:
        """Takes a policy. The requests of a token that has gone or changed are stopped."""
        if given == self.policy:
            return
        before, self.policy, self._known = self._known, given, {}
        for token in given.tokens if given else ():
            old = before.get(token.sha256)
            is_same = old is not None and old[0] == token
            self._known[token.sha256] = before.pop(token.sha256) if is_same else (token, _caller(token))
        self._by_name = {token.name: caller for token, caller in self._known.values()}
        self.quotas.apply(given.quotas if given else ())
        for token, caller in before.values():
            self._revoked[token.sha256] = token.name
            caller.revoke()
        self.on_change()


class FileGuard(Guard):
    """A guard that follows the file of `--tokens`. FNMESH_TOKEN, if it is set, may do everything."""

    def __init__(self, token: str, path: Path) -> None:
        if policy.SECRET.fullmatch(token):
            raise invalid(
                f"{rpc.TOKEN_VARIABLE} holds a token from `fnmesh token`, to which it would give every role "
                "for good; start the coordinator without it"
            )
        super().__init__(token)
        self._path = path
        self._own_token = policy.new_secret()
        self._built_in = [_token(_OWN_FRONT_ENDS, Role.WORKER, self._own_token)]
        self._built_in += [_token("", "", token)] if token else []
        self._seen = self._stamp()
        self._load()

    @property
    def own_token(self) -> str:
        return self._own_token

    def refresh(self) -> None:
        if (stamp := self._stamp()) == self._seen:
            return
        self._seen, before = stamp, self._entries()
        try:
            self._load()
        except Error as error:
            log.error("the tokens and quotas stay as they were: %s", error)
        after = self._entries()
        for kind, name in sorted(before.keys() | after.keys()):
            old, new = before.get((kind, name)), after.get((kind, name))
            if old != new:
                fate = "removed" if new is None else "added" if old is None else "changed"
                audit.record(f"{kind} {fate}", subject=name)

    def _load(self) -> None:
        loaded = policy.read(self._path)
        loaded.tokens.extend(self._built_in)
        self.apply(loaded)

    def _stamp(self) -> object:
        try:
            found = os.stat(self._path)
        except OSError as error:
            return error.errno
        return found.st_ino, found.st_size, found.st_ctime_ns

    def _entries(self) -> dict[tuple[str, str], object]:
        assert self.policy is not None
        return {
            **{("token", token.name): token for token in self.policy.tokens},
            **{("quota", quota.namespace): quota for quota in self.policy.quotas},
        }


def _token_in(authorization: str) -> bytes:
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.encode(errors="replace") if scheme.lower() == "bearer" else b""


def _token(name: str, role: str, secret: str) -> Token:
    return Token(name=name, role=role, namespaces=[EVERY_NAMESPACE], sha256=policy.digest(secret.encode()))


def _caller(token: Token) -> Caller:
    namespaces = None if EVERY_NAMESPACE in token.namespaces else frozenset(token.namespaces)
    return Caller(token.name, token.role, _PERMISSIONS[token.role], namespaces)


def _unauthenticated(token: bytes) -> Error:
    return Error(
        StatusCode.UNAUTHENTICATED,
        f"{'the token is wrong' if token else 'this mesh needs a token'}; set {rpc.TOKEN_VARIABLE}, "
        "pass token= in Python, or send the header 'Authorization: Bearer TOKEN'",
    )


def _revoked(name: str) -> Error:
    return Error(
        StatusCode.UNAUTHENTICATED,
        f"the token {label(name)!r} has been revoked, and a request that was in progress then "
        "may or may not have taken effect; ask the mesh's operator for another",
    )
