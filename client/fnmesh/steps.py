"""Lets one method serve both the blocking client and the asyncio one.

Such a method is a generator that yields the result of each call that may wait, and is sent its value. In the
blocking client that result already is the value. In the asyncio client it is an awaitable, which is awaited.

    @waits
    def definition(self) -> Steps[FunctionDef]:
        response = yield self.transport.request("GetFunction", request)
        return response.definition
"""

import functools
import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast, overload

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Steps: TypeAlias = Generator[Any, Any, T]


class Asynchronous:
    """Marks the classes of the asyncio client. Their `waits` methods return coroutines."""

    is_async = True


class _Method(Protocol[P, T_co]):
    @overload
    def __get__(self, instance: Asynchronous, owner: Any) -> Callable[P, Coroutine[Any, Any, T_co]]: ...

    @overload
    def __get__(self, instance: object, owner: Any) -> Callable[P, T_co]: ...


def waits(steps: Callable[Concatenate[Any, P], Steps[T]]) -> _Method[P, T]:
    """Makes a method of a generator. It blocks, or if `self.is_async`, returns a coroutine."""

    @functools.wraps(steps)
    def method(self: Any, /, *args: P.args, **options: P.kwargs) -> Any:
        return (run_async if self.is_async else run_blocking)(steps(self, *args, **options))

    return cast(_Method[P, T], method)


def run(client: object, steps: Steps[Any]) -> Any:
    """Runs steps in the way of a mesh or a handle."""
    return (run_async if getattr(client, "is_async", False) else run_blocking)(steps)


def run_blocking(steps: Steps[T]) -> T:
    value = None
    try:
        while True:
            value = steps.send(value)
    except StopIteration as end:
        return cast(T, end.value)


async def run_async(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                value = await step if inspect.isawaitable(step) else step
            except GeneratorExit:
                raise
            except BaseException as exception:
                step = steps.throw(exception)
            else:
                step = steps.send(value)
    except StopIteration as end:
        return cast(T, end.value)
