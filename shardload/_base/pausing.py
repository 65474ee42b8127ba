"""Keeps the cycle collector from rescanning a large manifest as it grows."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# The pauses that turned the collector off, in any thread.
_pauses: set[object] = set()
_MANY_OBJECTS = 50_000


@contextmanager
def gc_paused() -> Iterator[None]:
    """With 100,000 tensors the collector would take a third of the time, and free nothing.

    It is off for the whole process, so use this around parsing and planning, never around a wait.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.add(pause := object())
    gc.disable()
    try:
        yield
    finally:
        # Or each young generation would scan them all in turn. This moves them to the oldest
        # unscanned, but would also undo a caller's own freeze.
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have ended the pause does not exist in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_child)
