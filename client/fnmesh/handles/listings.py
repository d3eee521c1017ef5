"""Read-only mappings of what a mesh holds. Each use asks the coordinator."""

import asyncio
from collections.abc import Callable, Generator, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

from fnmesh.steps import Steps, run_async, run_blocking
from fnmesh.transport.base import Transport
from fnmesh_protos.v1.mesh_pb2 import ListRequest

T = TypeVar("T")


class Listing(Mapping[str, T]):
    """A mapping by name. Used as a mapping, it blocks; in asyncio code, await it for a dict."""

    def __init__(self, mesh: Any, kind: str, handle: Callable[[Any], T]) -> None:
        """`kind` is "Functions", "Variables" or "Models", and `handle` wraps an entry's info."""
        self._mesh = mesh
        self._kind = kind
        self._handle = handle

    def __getitem__(self, name: str) -> T:
        return (self._fetch(name) if name and isinstance(name, str) else {})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch())

    def __len__(self) -> int:
        return len(self._fetch())

    def items(self) -> ItemsView[str, T]:
        return self._fetch().items()

    def values(self) -> ValuesView[T]:
        return self._fetch().values()

    def __repr__(self) -> str:
        return repr(self._fetch())

    def __await__(self) -> Generator[Any, None, dict[str, T]]:
        if self._mesh.is_async:
            return run_async(self.fetch(self._mesh.transport)).__await__()
        return asyncio.to_thread(self._fetch).__await__()

    def fetch(self, transport: Transport, name: str = "") -> Steps[dict[str, T]]:
        """Asks for the entry of one name, or for all of them."""
        request = ListRequest(namespace=self._mesh.namespace, name=name)
        response = yield transport.request(f"List{self._kind}", request)
        handles: list[Any] = [self._handle(info) for info in getattr(response, self._kind.lower())]
        return {handle.name: handle for handle in handles}

    def _fetch(self, name: str = "") -> dict[str, T]:
        return run_blocking(self.fetch(self._mesh.blocking.transport, name))
