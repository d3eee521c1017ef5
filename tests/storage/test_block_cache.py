import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fnmesh_storage.files import BlockCache
from tests.storage.support import fails

CONTENT = bytes(range(45))


class Source:
    def __init__(self):
        self.content = CONTENT
        self.calls = []
        self.now = 0

    def __call__(self, offset, size):
        self.calls.append((offset, size))
        return self.content[offset : offset + size]


@pytest.fixture
def source():
    return Source()


def test_whole_blocks_are_fetched_once(source):
    cache = BlockCache(10, 100, 0)
    assert cache.read("f", 7, 0, source) == b""
    assert source.calls == []
    assert cache.read("f", 7, 5, source) == CONTENT[7:12]
    assert cache.read("f", 0, 20, source) == CONTENT[:20]
    assert source.calls == [(0, 10), (10, 10)]


def test_only_a_read_that_starts_past_the_end_fails(source):
    cache = BlockCache(10, 100, 0)
    assert cache.read("f", 38, 50, source) == CONTENT[38:]
    assert BlockCache(9, 100, 0).read("f", 38, 50, source) == CONTENT[38:]
    for offset in (45, 49, 70):
        with fails("OUT_OF_RANGE"):
            cache.read("f", offset, 1, source)
    assert cache.read("f", 44, 1, source) == CONTENT[44:]


@pytest.mark.parametrize(("block_size", "max_bytes"), [(0, 100), (10, 0), (10, 20)])
def test_reads_that_cannot_be_kept_pass_through(source, block_size, max_bytes):
    cache = BlockCache(block_size, max_bytes, 0)
    assert cache.read("f", 3, 21, source) == CONTENT[3:24]
    assert (source.calls, cache.bytes_held) == ([(3, 21)], 0)


def test_the_least_recently_used_block_goes_first(source):
    cache = BlockCache(10, 20, 0)
    for offset in (0, 10, 0, 20, 0, 10):
        cache.read("f", offset, 1, source)
    assert [offset for offset, _ in source.calls] == [0, 10, 20, 10]
    assert cache.bytes_held == 20


def test_a_stale_block_drops_its_whole_file(source):
    cache = BlockCache(10, 100, 5, clock=lambda: source.now)
    cache.read("f", 0, 1, source)
    source.now = 5
    cache.read("f", 0, 20, source)
    cache.read("other", 0, 1, source)
    assert len(source.calls) == 3
    source.now = 6
    cache.read("f", 0, 1, source)
    assert (len(source.calls), cache.bytes_held) == (4, 20)
    source.now = 11
    cache.prune()
    assert cache.bytes_held == 10


def test_no_staleness_means_never(source):
    cache = BlockCache(10, 100, 0, clock=lambda: source.now)
    for source.now in (0, 10**9):
        cache.prune()
        cache.read("f", 0, 1, source)
    assert len(source.calls) == 1


def test_a_new_signature_drops_the_file(source):
    cache = BlockCache(10, 100, 0)
    assert cache.validate("f", 1)
    cache.read("f", 0, 1, source)
    assert (cache.validate("f", 1), cache.bytes_held) == (True, 10)
    assert (cache.validate("f", 2), cache.bytes_held) == (False, 0)


def test_a_short_block_before_a_held_one_is_an_error(source):
    cache = BlockCache(10, 100, 0)
    cache.read("f", 20, 1, source)
    source.content = CONTENT[:5]
    with fails("INTERNAL", "shrank"):
        cache.read("f", 0, 1, source)


def test_a_failed_fetch_is_tried_again(source):
    cache = BlockCache(10, 100, 0)
    with pytest.raises(ZeroDivisionError):
        cache.read("f", 0, 4, lambda offset, size: 1 / 0)
    assert cache.read("f", 0, 4, source) == CONTENT[:4]


def test_a_file_dropped_during_a_fetch_stays_out(source):
    cache = BlockCache(10, 100, 0)
    assert cache.read("f", 0, 4, lambda *span: cache.forget("f") or source(*span)) == CONTENT[:4]
    assert cache.bytes_held == 0


def test_readers_share_a_fetch_and_different_blocks_overlap(source):
    cache, both_fetching = BlockCache(10, 100, 0), threading.Barrier(2, timeout=60)

    def fetch(offset, size):
        both_fetching.wait()
        return source(offset, size)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda offset: cache.read("f", offset, 10, fetch), [0] * 4 + [10] * 4))
    assert results == [CONTENT[:10]] * 4 + [CONTENT[10:20]] * 4
    assert len(source.calls) == 2


def test_random_reads_from_many_threads_are_right(source):
    cache, generator = BlockCache(7, 30, 0), random.Random(0)
    reads = [(generator.choice("ab"), generator.randrange(45), generator.randrange(40)) for _ in range(2000)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda read: cache.read(*read, source), reads))
    assert results == [CONTENT[offset : offset + size] for _, offset, size in reads]
    assert 0 < cache.bytes_held <= 30
