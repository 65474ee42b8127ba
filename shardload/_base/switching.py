"""Makes a thread that runs Python hand the interpreter lock over sooner, for the time of a load."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_INTERVAL_S = 0.0005
_usual_s: float | None = None  # while it is lowered


@contextmanager
def quick_thread_switches() -> Iterator[None]:
    """Beside a busy thread, each system call of a load's serial steps would cost 5 ms.

    The setting is the whole process's. Of loads that overlap, the first sets and restores it.
    """
    global _usual_s
    if (usual_s := sys.getswitchinterval()) <= _INTERVAL_S:
        yield
        return
    _usual_s = usual_s
    sys.setswitchinterval(_INTERVAL_S)
    try:
        yield
    finally:
        _restore(usual_s)


def _restore(usual_s: float | None) -> None:
    global _usual_s
    if usual_s is not None and sys.getswitchinterval() == _INTERVAL_S:  # else the caller set it
        _usual_s = None
        sys.setswitchinterval(usual_s)


os.register_at_fork(after_in_child=lambda: _restore(_usual_s))
