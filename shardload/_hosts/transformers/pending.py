"""A stream of tensors, as the lazy state dict that Transformers takes from a safetensors file."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from transformers import core_model_loading

from shardload._base.errors import ShardloadError
from shardload._base.text import quoted
from shardload._hosts.transformers.rebinding import rebound, uses
from shardload._native.heap import release_free_pages
from shardload._types.manifest import TensorInfo


class Feed:
    """Hands out each tensor once, to any thread. Whichever thread waits pulls the stream on.

    Transformers goes through `names` in their order, and queues a job for each one that it has a
    place for. So a name that it has passed without one is dropped as it arrives. `forgo` tells the
    stream of such names, and every rank must call it.
    """

    def __init__(
        self,
        uri: str,
        names: Iterable[str],
        tensors: Iterator[tuple[str, torch.Tensor]],
        stream_bytes: int,
        forgo: Callable[[Collection[str]], None],
    ) -> None:
        self._uri, self._tensors, self._forgo = uri, tensors, forgo
        self._places = {name: place for place, name in enumerate(names)}
        self._wanted: set[str] = set()
        self._passed = 0
        self._arrived: dict[str, torch.Tensor] = {}
        self._undecided: list[str] = []  # they came early, with a tensor on the same record
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        self._trim_bytes, self._shard_bytes = stream_bytes // 4, 0
        self.is_used = False

    def announce(self, name: str, *, is_wanted: bool) -> None:
        if is_wanted:
            self._wanted.add(name)
        self._passed, self.is_used = self._places[name] + 1, True

    def convert(self, model: Any, state_dict: Mapping[str, Any], *args: Any, **how: Any) -> Any:
        """Transformers' own. It queues all its jobs, and then shows a bar while they run."""
        own: Any = core_model_loading.convert_and_load_state_dict_in_model
        offered = {t.name for t in state_dict.values() if isinstance(t, PendingTensor)}

        def bar(*args: Any, **options: Any) -> Any:
            self._forgo(offered - self._wanted)
            queueing.close()
            return own.__globals__["tqdm"](*args, **options)

        with ExitStack() as queueing:
            replacements: dict[str, Any] = {"spawn_materialize": _spawn_materialize}
            if uses(own, "tqdm"):
                # The jobs wait, so that all ranks are at the same tensor when they forgo the rest.
                queueing.enter_context(self._lock)
                replacements["tqdm"] = bar
            return rebound(own, **replacements)(model, state_dict, *args, **how)

    def take(self, name: str) -> torch.Tensor:
        self.is_used = True
        while (tensor := self._arrived.pop(name, None)) is None:
            with self._lock:
                if name not in self._arrived and not self._pull():
                    raise ShardloadError(
                        f"{self._uri}: Transformers asked for {quoted(name)} twice, or out of "
                        "turn. Load the model with shardload.load_into instead."
                    )
        return tensor

    def note_shard(self, nbytes: int) -> None:
        """Fusing shards frees several times their size, in blocks that the heap would keep."""
        self._shard_bytes += nbytes
        if self._shard_bytes >= self._trim_bytes:
            self._shard_bytes = 0
            release_free_pages()

    def finish(self) -> None:
        """Read on to the end, which the other ranks and the last checks need."""
        with self._lock:
            while self._pull():
                self._arrived.clear()
                self._undecided.clear()

    def stop(self) -> None:
        """Once this returns, no thread touches the stream."""
        with self._lock:
            self._failure = self._failure or ShardloadError(f"{self._uri}: the load has ended")
            self._arrived.clear()

    def _pull(self) -> bool:
        if self._failure is not None:
            raise self._failure
        try:
            name, self._arrived[name] = next(self._tensors)
        except StopIteration:
            return False
        except BaseException as error:
            self._failure = error
            raise
        if passed := self._passed:
            names, self._undecided = [*self._undecided, name], []
            for name in names:
                if self._places[name] >= passed:
                    self._undecided.append(name)
                elif name not in self._wanted:
                    self._arrived.pop(name, None)
        return True


class PendingTensor:
    """A tensor that is on its way. Indexing it waits for it."""

    def __init__(self, feed: Feed, info: TensorInfo) -> None:
        self.feed, self.name = feed, info.name
        self.shape, self.dtype = torch.Size(info.shape), info.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> torch.Tensor:
        whole = self.feed.take(self.name)
        return whole if index is Ellipsis else _apart(whole[index], whole)


def _spawn_materialize(pool: Any, tensor: Any, *args: Any, **how: Any) -> Any:
    """In place of Transformers' own, which queues the job that takes one tensor."""
    if isinstance(tensor, PendingTensor):
        sharding = how.get("sharding_op")
        is_wanted = sharding is None or _takes_part(sharding, tensor.shape, how.get("tensor_idx"))
        tensor.feed.announce(tensor.name, is_wanted=is_wanted)
        if is_wanted and sharding is not None:
            how["sharding_op"] = _ShardOfWhole(sharding)
    return core_model_loading.spawn_materialize(pool, tensor, *args, **how)


class _ShardOfWhole:
    """A shard may be several slices, and must not keep the whole alive."""

    def __init__(self, sharding_op: Any) -> None:
        self._sharding_op = sharding_op

    def shard_tensor(self, pending: PendingTensor, **how: Any) -> torch.Tensor:
        whole = pending[...]
        shard = _apart(self._sharding_op.shard_tensor(whole, **how), whole)
        pending.feed.note_shard(shard.nbytes)
        return shard


def _apart(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    is_view = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    if is_view and part.nbytes < whole.untyped_storage().nbytes():
        return part.clone(memory_format=torch.contiguous_format)
    return part


class _Sliced(Exception):
    pass


class _Probe:
    def __init__(self, shape: torch.Size) -> None:
        self.get_shape = lambda: list(shape)

    def __getitem__(self, _: Any) -> None:
        raise _Sliced


def _takes_part(sharding_op: Any, shape: torch.Size, tensor_idx: int | None) -> bool:
    """Not so of another rank's expert."""
    try:
        sharding_op.shard_tensor(_Probe(shape), tensor_idx=tensor_idx)
    except _Sliced:
        return True
    return False
