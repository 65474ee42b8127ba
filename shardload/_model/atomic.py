"""`atomic=True`: each change to the model is noted, so that it can be undone if any rank fails."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._model import placing
from shardload._model.changes import Changes
from shardload._model.custom_code import custom_code
from shardload._model.layout import Layout, is_plain, local_of
from shardload._model.matching import Assignment
from shardload._model.names import canonical
from shardload._read.bare_values import blocks_of
from shardload._types.geometry import Box

T = TypeVar("T")

_OTHERWISE = "Load a second one without atomic=True, and use it once that has succeeded."


def require_plain_modules(uri: str, model: object) -> None:
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        if any(custom_code(module, module is model)):
            name = f"{quoted(path) if path else 'the model'} ({type(module).__name__})"
            raise _refusal(uri, f"{name} has loading code of its own")


def require_plain_tensors(uri: str, copies: Iterable[Assignment]) -> None:
    for key, destination, _ in copies:
        if is_lazy(destination):
            raise _refusal(uri, f"{quoted(canonical(key))} is lazy, so loading would build it")
        if not is_plain(destination):
            raise _refusal(uri, f"{quoted(canonical(key))} is filled by a copy_ of its own")


def require_plain_optimizer(uri: str, optimizer: torch.optim.Optimizer) -> None:
    method = getattr(optimizer.load_state_dict, "__func__", None)
    if method is not torch.optim.Optimizer.load_state_dict or torch_internals.has_load_hooks(
        optimizer
    ):
        raise _refusal(
            uri, f"the optimizer ({type(optimizer).__name__}) has loading code of its own"
        )


def _refusal(uri: str, cause: str) -> MismatchError:
    return MismatchError(f"{uri}: {cause}, which atomic=True could not undo. {_OTHERWISE}")


class UndoLog(ExitStack):
    """Makes changes. Closing it undoes them, the last first, and needs no memory."""

    def adopt(self, destination: torch.Tensor, local: torch.Tensor, layout: Layout) -> None:
        self.callback(placing.swap, destination, placing.adopt(destination, local, layout))

    @torch.inference_mode()
    def exchange(self, destination: torch.Tensor, new: torch.Tensor) -> None:
        """The old values take the place of the new, so that there is never a third copy."""
        own, new, moved = _copyable(local_of(destination)), _copyable(new), list[Box]()
        self.callback(_copy_back, destination, new, moved)
        for box in blocks_of(tuple(new.shape)):
            old = own[box.slices].to(new.device, copy=True)
            try:
                own[box.slices].copy_(new[box.slices])
            finally:
                new[box.slices].copy_(old)
                moved.append(box)

    def copy_into(self, destination: torch.Tensor, source: Any, layout: Layout) -> None:
        """For the few tensors that could not be read in their own shape and dtype."""
        if destination.is_meta:
            blank = torch.empty_like(local_of(destination), device=layout.device)
            self.adopt(destination, blank, layout)
        else:
            old = local_of(destination).to("cpu", copy=True)
            self.callback(_copy_back, destination, old, [Box.whole(old.shape)])
        is_old_scalar = source.dim() > destination.dim()  # torch before 0.4 had none
        placing.copy_into(destination, source[0] if is_old_scalar else source, layout)

    def keep(self, optimizer: torch.optim.Optimizer) -> None:
        """Torch's loading gives it a new state and new groups, and leaves the old ones whole."""
        for fields in vars(optimizer), optimizer.defaults:
            self.callback(fields.update, dict(fields))
            self.callback(fields.clear)


@torch.inference_mode()
def _copy_back(destination: torch.Tensor, old: torch.Tensor, boxes: list[Box]) -> None:
    own = _copyable(local_of(destination))  # FSDP2 may have moved it since
    for box in boxes:
        own[box.slices].copy_(_copyable(old)[box.slices])


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Torch has no copy for some of its narrow dtypes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def commit(
    channel: Channel, changes: Changes, write: Callable[[UndoLog], T], handle: Callable[[], None]
) -> T:
    """Call inside `signals_held`, with what it yields. The vote is the last thing that can fail."""
    log = UndoLog()
    changes.model = changes.optimizer = True
    try:
        result = write(log)
        handle()
        channel.vote()
    except BaseException:
        log.close()
        changes.model = changes.optimizer = False
        raise
    changes.is_complete = True
    return result


@contextmanager
def signals_held() -> Iterator[Callable[[], None]]:
    """A handler, as Ctrl-C's, may raise. In here they run only when the yielded function does."""
    pending: list[tuple[Any, int, Any]] = []

    def handle() -> None:
        while pending:
            handler, *arguments = pending.pop(0)
            handler(*arguments)

    with ExitStack() as stack:
        stack.callback(handle)
        is_main = threading.current_thread() is threading.main_thread()  # no other runs them
        for number in signal.valid_signals() if is_main else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda n, frame, own=handler: pending.append((own, n, frame)))  # type: ignore[misc]
        yield handle
