"""One step of a run, as far as the run's folder tells of it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Step:
    number: int  # -1 if nothing gives one, as with the dates in Ray Train's names
    name: str  # its path within the run's folder
    is_folder: bool
    # What its trainer recorded outside it: that its save ended, or why it cannot have.
    is_recorded: bool = False
    fault: str | None = None
    earlier: tuple[str, ...] = ()  # the names of up to two folders before it, the nearest first
    # Before it in the list, although nothing says that they are older.
    tied_with: tuple["Step", ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def of(cls, listed: str, number: int | None) -> "Step":
        """From a name in a listing, where a folder's ends in "/"."""
        return cls(-1 if number is None else number, listed.rstrip("/"), listed.endswith("/"))

    @property
    def listed(self) -> str:
        return self.name + "/" * self.is_folder
