"""One progress bar, or the caller's function, for the whole world."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

ProgressOption = bool | Callable[[int, int], object] | None


class Progress:
    """Set `total` once it is known."""

    def __init__(self, option: ProgressOption) -> None:
        self.total = self.done = 0
        self._callback = option if callable(option) else None
        on_screen = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._bar = _bar() if option is True or (option is None and on_screen) else None

    def __enter__(self) -> "Progress":
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._show(self.total)
        finally:
            if self._bar is not None:
                self._bar.stop()

    def update(self, done: int) -> None:
        """Headers and repeated reads count in `done`, so it may pass the total."""
        if self.done < done < self.total:
            self._show(done)

    def _show(self, done: int) -> None:
        self.done = done
        if self._callback:
            self._callback(done, self.total)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, total=self.total)


def _bar() -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        "loading",
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=None)
    return bar
