"""The one place that says, on any error, whether the caller's model and optimizer changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from shardload._base.errors import ShardloadError


@dataclass
class Changes:
    """Each is set just before the first write, and stays set if the load starts again."""

    has_optimizer: bool
    model: bool = False
    optimizer: bool = False
    is_complete: bool = False  # an atomic load has succeeded on all ranks

    @contextmanager
    def stated_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, ShardloadError) and len(error.args) == 1:
                error.args = (f"{str(error).removesuffix('.')}. {self._statement()}",)
            else:  # another class's arguments may be more than text
                error.add_note(self._statement())
            raise

    def _statement(self) -> str:
        if self.is_complete:
            return "The load had already succeeded, on every rank."
        said = {False: "is unchanged", True: "may be partly overwritten"}
        statement = f"The model {said[self.model]}"
        if self.has_optimizer:
            statement += f", and the optimizer {said[self.optimizer]}"
        return statement + ("; use it only after a load has succeeded." if self.model else ".")
