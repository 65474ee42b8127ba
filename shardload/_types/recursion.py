"""Recursion that Python's limit does not bound, for trees as deep as `max_nesting` allows."""

from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

# A recursive function as a generator: `value = yield f(child)` stands for `value = f(child)`.
Recursive = Generator[Any, Any, T]


def evaluate(call: Recursive[T]) -> T:
    """An exception ends all the calls at once: none can catch one from a call that it made."""
    stack: list[Recursive[Any]] = [call]
    value: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as returned:
            stack.pop()
            value = returned.value
    return value
