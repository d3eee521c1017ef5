"""What is particular to the journal in PostgreSQL: the lease, the fence, and outages."""

import contextlib
import time

import pytest

from fnmesh_storage.journal import FORMAT_VERSION, Put, SupersededError, UnreachableError
from fnmesh_storage.journal.copying import opened
from fnmesh_storage.journal.lease import Lease
from fnmesh_storage.journal.postgres import PostgresJournal
from tests.faults.proxy import Proxy
from tests.postgres import run
from tests.server.support import eventually, free_port, refused

SECONDS = 0.3


@pytest.fixture
def url(postgres):
    url = postgres.new_database()
    with opened(url) as journal:
        journal.write([Put("a", [b"one"]), Put("b", [b"two"])])
    return url


@pytest.fixture
def take_over(url):
    """Waits for the lease, and returns it and the journal."""
    with contextlib.ExitStack() as stack:

        def take_over(url=url):
            lease = Lease(url, SECONDS)
            stack.callback(lease.database.close)
            eventually(lambda: lease.try_to_acquire("a test"))
            return lease, stack.enter_context(contextlib.closing(PostgresJournal(url, lease.epoch)))

        yield take_over


def held(journal):
    return [record.tobytes() for record in journal.scan("")]


def test_a_lease_passes_on_only_once_its_holder_has_stopped_relying_on_it(url, take_over):
    first, _ = take_over()
    second = Lease(url, SECONDS)
    for _ in range(6):
        assert first.renew() and not second.try_to_acquire("another")
        time.sleep(SECONDS / 4)
    assert second.rival == "a test"
    eventually(lambda: second.try_to_acquire("another"))
    assert not first.is_valid and not first.renew()
    assert second.epoch == first.epoch + 1
    second.release()
    third = Lease(url, SECONDS)
    assert third.try_to_acquire("a third") and not second.is_valid


def test_a_journal_that_was_taken_over_can_neither_write_nor_read(take_over):
    for use in (lambda old: old.write([Put("a", [b"stale"])]), held):
        _, old = take_over()
        _, new = take_over()
        with pytest.raises(SupersededError):
            use(old)
        with pytest.raises(SupersededError):
            old.reconnect()
        assert held(new) == [b"one", b"two"]


def test_a_writer_that_stalls_inside_a_batch_does_not_block_its_successor(take_over):
    def changes():
        yield Put("a", [bytes(5 << 20)])
        successors.append(take_over()[1])
        yield Put("b", [b"stale"])

    successors = []
    with pytest.raises((UnreachableError, SupersededError)):
        take_over()[1].write(changes())
    assert held(successors[0]) == [b"one", b"two"]


@pytest.mark.parametrize("is_stored", [False, True])
def test_reconnecting_tells_whether_an_unanswered_write_was_stored(postgres, url, take_over, is_stored):
    with Proxy(postgres.port) as proxy:
        _, journal = take_over(url.replace(f"127.0.0.1:{postgres.port}", proxy.address))
        before = journal.batch
        proxy.cut_at_next("answer" if is_stored else "request")
        with pytest.raises(UnreachableError) as caught:
            journal.write([Put("b", [b"new"])])
        assert caught.value.may_have_committed
        journal.reconnect()
        assert (journal.batch - before, held(journal)) == (
            is_stored,
            [b"one", b"new" if is_stored else b"two"],
        )


def test_a_database_that_has_lost_an_acknowledged_batch_is_refused(url, take_over):
    _, journal = take_over()
    journal.close()
    run(url, "UPDATE fnmesh_head SET batch = batch - 1")
    with refused("DATA_LOSS", "was acknowledged"):
        journal.reconnect()


@pytest.mark.parametrize(
    ("statement", "code", "words"),
    [
        ("UPDATE fnmesh_pieces SET data = 'onf' WHERE key = 'a'", "DATA_LOSS", "fails its checksum"),
        ("DELETE FROM fnmesh_pieces WHERE key = 'a'", "DATA_LOSS", "records are missing"),
        ("DELETE FROM fnmesh_head", "DATA_LOSS", "head is missing"),
        ("DELETE FROM fnmesh_lease", "DATA_LOSS", "no lease"),
        (f"UPDATE fnmesh_head SET format = {FORMAT_VERSION + 1}", "FAILED_PRECONDITION", "upgrade fnmesh"),
    ],
)
def test_damage_and_newer_formats_are_refused(url, statement, code, words):
    run(url, statement)
    with refused(code, words), opened(url) as journal:
        held(journal)


@pytest.mark.parametrize(("end", "code"), [("/state", "UNAVAILABLE"), ("/state?no=1", "INVALID_ARGUMENT")])
def test_no_error_shows_the_password(end, code):
    with refused(code) as caught, opened(f"postgresql://me:hunter2@127.0.0.1:{free_port()}{end}"):
        pass
    assert "hunter2" not in str(caught.value)
