"""The file of tokens and quotas, and the commands that edit it."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnmesh_protos import policy
from fnmesh_server.auth.guard import FileGuard
from tests.models.support import command
from tests.server.support import refused


@pytest.fixture
def file(tmp_path):
    return tmp_path / "my tokens.json"


def create(file, name, *flags):
    return command("token", "create", name, "--role", "call", "--tokens", file, *flags).stdout.strip()


def listed(file, what):
    return json.loads(command(what, "list", "--json", "--tokens", file).stdout)


def test_the_file_holds_hashes_and_only_its_owner_reads_it(file):
    secret = create(file, "ada", "--namespace", "équipe", "--namespace", "b")
    assert secret not in file.read_text()
    assert policy.digest(secret.encode()) in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o640)
    create(file, "bob")
    command("token", "revoke", "bob", "--tokens", file)
    assert listed(file, "token") == [{"name": "ada", "role": "call", "namespaces": ["équipe", "b"]}]
    assert (file.stat().st_mode & 0o777, list(file.parent.iterdir())) == (0o640, [file])


def test_a_quota_keeps_the_limit_that_is_left_out(file):
    for flags in (("--memory", "1KiB"), ("--calls", 5)):
        command("quota", "set", "team", *flags, "--tokens", file)
    assert listed(file, "quota") == [{"namespace": "team", "memory": 1024, "calls": 5}]
    command("quota", "remove", "team", "--tokens", file)
    assert listed(file, "quota") == []


def test_a_bad_edit_changes_nothing(file):
    create(file, "ada")
    before = file.read_bytes()
    for code, cause, *args in (
        ("INVALID_ARGUMENT", "already named", "token", "create", "ada", "--role", "call"),
        ("INVALID_ARGUMENT", "cannot name a token", "token", "create", "a/b", "--role", "call"),
        (
            "INVALID_ARGUMENT",
            "every namespace",
            "token",
            "create",
            "w",
            "--role",
            "worker",
            "--namespace",
            "a",
        ),
        ("NOT_FOUND", "no token named", "token", "revoke", "bob"),
        ("INVALID_ARGUMENT", "needs a limit", "quota", "set", "team"),
        ("NOT_FOUND", "no quota", "quota", "remove", "team"),
    ):
        with refused(code, cause):
            command(*args, "--tokens", file)
    assert file.read_bytes() == before


def test_edits_at_the_same_time_are_all_kept(file):
    def add(number):
        with policy.editing(file) as held:
            held.quotas.add(namespace=str(number), calls=1)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(32)))
    assert len(policy.read(file).quotas) == 32


def test_a_file_as_windows_saves_it_is_read(file):
    secret = create(file, "ada")
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert FileGuard("", file).identify(f"Bearer {secret}", "Call").name == "ada"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "upgrade fnmesh"),
        ('"call"', '""', "use one of call, write, admin, worker"),
        ('"role"', '"rolle"', "rolle"),
        ('"sha256": "', '"sha256": "x', "SHA-256"),
        ('"default"', "", "needs namespaces"),
        ("}", "", "not a valid file"),
    ],
)
def test_a_coordinator_does_not_start_with_a_bad_file(file, old, new, cause):
    create(file, "ada")
    file.write_text(file.read_text().replace(old, new))
    with refused("INVALID_ARGUMENT", cause):
        FileGuard("", file)


def test_a_token_from_the_file_cannot_become_the_coordinators_own(file):
    with refused("INVALID_ARGUMENT", "start the coordinator without it"):
        FileGuard(create(file, "ada"), file)


def test_without_fnmesh_token_the_empty_token_lets_nobody_in(file):
    create(file, "ada")
    guard = FileGuard("", file)

    async def identify(header):
        with refused("UNAUTHENTICATED", "needs a token"):
            guard.identify(header, "Call")

    for header in ("", "Bearer ", "Basic Og=="):
        asyncio.run(identify(header))
