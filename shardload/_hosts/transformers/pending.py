"""A stream of tensors, as the lazy state dict that Transformers takes from a safetensors file."""

import threading
from collections.abc import Iterator
from typing import Any

import torch

from shardload._base.errors import ShardloadError
from shardload._base.text import quoted
from shardload._types.manifest import TensorInfo


class Feed:
    """Hands out each tensor once, to any thread. Whichever thread waits pulls the stream on."""

    def __init__(self, uri: str, tensors: Iterator[tuple[str, torch.Tensor]]) -> None:
        self._uri, self._tensors = uri, tensors
        self._arrived: dict[str, torch.Tensor] = {}
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._in_use = threading.local()

    def take(self, name: str, *, may_repeat: bool) -> torch.Tensor:
        """With `may_repeat`, this thread can have it again until it asks for another."""
        held = vars(self._in_use)
        if (tensor := held.get(name)) is None:
            held.clear()
            while (tensor := self._arrived.pop(name, None)) is None:
                with self._lock:
                    if name not in self._arrived and not self._pull():
                        raise ShardloadError(
                            f"{self._uri}: Transformers asked for {quoted(name)} twice. Load the "
                            "model with shardload.load_into instead."
                        )
        if may_repeat:
            held[name] = tensor
        return tensor

    def finish(self) -> None:
        """Read on to the end, which the other ranks and the last checks need."""
        with self._lock:
            while self._pull():
                self._arrived.clear()

    def stop(self) -> None:
        """Once this returns, no thread touches the stream."""
        with self._lock:
            self._failure = self._failure or ShardloadError(f"{self._uri}: the load has ended")
            self._arrived.clear()

    def _pull(self) -> bool:
        if self._failure is not None:
            raise self._failure
        try:
            self._arrived.update([next(self._tensors)])
        except StopIteration:
            return False
        except BaseException as error:
            self._failure = error
            raise
        return True


class PendingTensor:
    """A tensor that is on its way. Indexing it waits for it."""

    def __init__(self, feed: Feed, info: TensorInfo) -> None:
        self._feed, self._name = feed, info.name
        self.shape, self.dtype = torch.Size(info.shape), info.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> torch.Tensor:
        if index is Ellipsis:
            return self._feed.take(self._name, may_repeat=False)
        # A shard must not keep the whole alive.
        part = self._feed.take(self._name, may_repeat=True)[index]
        return part.clone(memory_format=torch.contiguous_format)
