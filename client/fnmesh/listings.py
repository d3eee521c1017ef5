"""Read-only mappings of what a mesh holds. Each use asks the coordinator."""

import asyncio
from collections.abc import Callable, Generator, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

T = TypeVar("T")


class Listing(Mapping[str, T]):
    """In asyncio code, await it for a dict without blocking."""

    def __init__(self, fetch: Callable[[str], dict[str, T]]) -> None:
        """`fetch` gives the entry of one name, or all of them for the empty name."""
        self._fetch = fetch

    def __getitem__(self, name: str) -> T:
        return (self._fetch(name) if name and isinstance(name, str) else {})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch(""))

    def __len__(self) -> int:
        return len(self._fetch(""))

    def items(self) -> ItemsView[str, T]:
        return self._fetch("").items()

    def values(self) -> ValuesView[T]:
        return self._fetch("").values()

    def __repr__(self) -> str:
        return repr(self._fetch(""))

    def __await__(self) -> Generator[Any, None, dict[str, T]]:
        return asyncio.to_thread(self._fetch, "").__await__()

    def wrapped(self, wrap: Callable[[T], Any]) -> "Listing[Any]":
        return Listing(lambda name: {key: wrap(item) for key, item in self._fetch(name).items()})
