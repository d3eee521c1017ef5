"""Reads, checks and rewrites the file of tokens and quotas. `docs/roles.md` describes it."""

import contextlib
import enum
import fcntl
import hashlib
import os
import re
import secrets
import stat
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import json_format

from fnmesh_protos.errors import Error, failed_precondition, invalid
from fnmesh_protos.v1.policy_pb2 import Policy, Token

FORMAT = 1
EVERY_NAMESPACE = "*"
# What `new_secret` gives. The prefix lets a scanner find a token that has leaked.
SECRET = re.compile(r"fnmesh_[0-9a-f]{64}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


class Role(enum.StrEnum):
    CALL = enum.auto()
    WRITE = enum.auto()
    ADMIN = enum.auto()
    WORKER = enum.auto()


def new_secret() -> str:
    return f"fnmesh_{secrets.token_hex(32)}"


def digest(secret: bytes) -> str:
    """Returns a token's hash. A token has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


def read(path: Path) -> Policy:
    try:
        policy = json_format.Parse(path.read_text("utf-8-sig"), Policy())
        check(policy)
    except OSError as error:
        raise failed_precondition(
            f"cannot read {path}: {error.strerror}; `fnmesh token create` makes a file of tokens"
        ) from None
    except (json_format.ParseError, UnicodeError, Error) as error:
        raise invalid(f"{path} is not a valid file of tokens: {' '.join(str(error).split())}") from None
    return policy


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Policy]:
    """Yields the file's policy, or an empty one, and then replaces the file in one step."""
    path = path.resolve()
    try:
        with _locked(path.parent) as folder:
            policy = read(path) if path.exists() else Policy(format=FORMAT)
            yield policy
            check(policy)
            _replace(path, json_format.MessageToJson(policy, ensure_ascii=False) + "\n")
            os.fsync(folder)
    except OSError as error:
        raise failed_precondition(
            f"cannot write {path}: {error.strerror}; give a file in a folder that you can write"
        ) from None


def check(policy: Policy) -> None:
    if policy.format != FORMAT:
        cure = "upgrade fnmesh" if policy.format > FORMAT else f'add "format": {FORMAT}'
        raise invalid(f"its format is {policy.format}, and this fnmesh reads {FORMAT}; {cure}")
    for token in policy.tokens:
        _check_token(token)
    for what, values in {
        "token is named": (token.name for token in policy.tokens),
        "token has the hash": (token.sha256 for token in policy.tokens),
        "quota is for": (quota.namespace for quota in policy.quotas),
    }.items():
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise invalid(f"more than one {what} {repeated[0]!r}; keep one")
    if not all(quota.namespace for quota in policy.quotas):
        raise invalid(f"a quota has no namespace; give one, or {EVERY_NAMESPACE!r} for each")


def _check_token(token: Token) -> None:
    if not _NAME.fullmatch(token.name) or token.name == "FNMESH_TOKEN":
        raise invalid(
            f"{token.name!r} cannot name a token; use a letter or digit, and up to 63 more or any of . _ @ -"
        )
    if token.role not in list(Role):
        raise invalid(f"the token {token.name!r} has the role {token.role!r}; use one of {', '.join(Role)}")
    if not _DIGEST.fullmatch(token.sha256):
        raise invalid(f"the token {token.name!r} has no SHA-256 of 64 hexadecimal digits; create it again")
    if not token.namespaces or not all(token.namespaces):
        raise invalid(f"the token {token.name!r} needs namespaces; name them, or give {EVERY_NAMESPACE!r}")
    if token.role == Role.WORKER and EVERY_NAMESPACE not in token.namespaces:
        raise invalid(
            f"the token {token.name!r} is a worker's, and a worker holds the values of every namespace; "
            f"give it {EVERY_NAMESPACE!r}"
        )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Keeps other editors out. The lock is on the folder, since the file is replaced."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def _replace(path: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".fnmesh-") as folder:
        draft = Path(folder, "draft")
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(0o600)
        if path.exists():  # the coordinator, which may be another user, must still be able to read it
            old = path.stat()
            os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(path)
