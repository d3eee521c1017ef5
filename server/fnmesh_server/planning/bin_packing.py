"""Finds a worker with room for each of some variables, or says by how much they do not fit."""

from collections.abc import Iterable, Mapping, Sequence

from fnmesh_protos.errors import Error, exhausted


def pack(what: str, items: Sequence[tuple[str, int]], room: Mapping[str, int]) -> list[str]:
    """Returns a worker for each item, given the items' names and sizes and each worker's free bytes.

    Neighbours stay together, since what runs on one worker needs no transfers. Only if that leaves gaps
    that are too small do the largest go first.
    """
    sizes = [size for _, size in items]
    check_total(what, sum(sizes), room)
    in_order = range(len(sizes))
    largest_first = sorted(in_order, key=lambda i: -sizes[i])
    for order, spread in ((in_order, False), (largest_first, False), (largest_first, True)):
        homes, left = _assign(order, sizes, room, spread)
        if min(left.values()) >= 0:
            return [homes[i] for i in in_order]
    raise _no_room(what, items, room, -min(left.values()))


def _assign(
    order: Iterable[int], sizes: Sequence[int], room: Mapping[str, int], spread: bool
) -> tuple[dict[int, str], dict[str, int]]:
    left, homes, device = dict(room), {}, ""
    for i in order:
        if spread or not device or sizes[i] > left[device]:
            device = max(left, key=left.__getitem__)
        homes[i] = device
        left[device] -= sizes[i]
    return homes, left


def check_total(what: str, total: int, room: Mapping[str, int]) -> None:
    if total > (free := sum(room.values())):
        raise _does_not_fit(
            what,
            f"it needs {total:,} bytes and the workers have {free:,} free, which is {total - free:,} too few",
        )


def check_each(what: str, room: Mapping[str, int]) -> None:
    """Refuses a placement that would leave a worker with less than no `room`."""
    for worker, free in room.items():
        if free < 0:
            raise _does_not_fit(
                what, f"what must go to {worker} needs {-free:,} bytes more than is free there"
            )


def _no_room(what: str, items: Sequence[tuple[str, int]], room: Mapping[str, int], excess: int) -> Error:
    most, (name, largest) = max(room.values()), max(items, key=lambda item: item[1])
    if largest > most:
        cause = (
            f"its variable {name!r} needs {largest:,} bytes and no worker has more than {most:,} free, "
            f"which is {largest - most:,} too few, unless it is sharded"
        )
    else:
        cause = f"its variables, each whole on one worker, need {excess:,} bytes more than the fullest has"
    return _does_not_fit(what, cause)


def _does_not_fit(what: str, cause: str) -> Error:
    return exhausted(f"{what} does not fit: {cause}; free some memory, add workers, or raise --memory")
