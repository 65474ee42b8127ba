"""The threads that pack and place an exchange's bytes, while the caller's thread sends others."""

from collections.abc import Callable
from concurrent.futures import Future, wait

import torch

from shardload._base.threads import ThreadPool
from shardload._distributed.channel import Channel
from shardload._memory import queues
from shardload._memory.ring import Buffer


class Lane:
    """A thread and a buffer, which serve one round at a time.

    `uploads` is for a group that carries only device memory.
    """

    def __init__(self, uploads: queues.CopyQueue | None) -> None:
        self._uploads, self._thread = uploads, ThreadPool(1, "shardload-exchange")
        self.pinned_for = uploads.device if uploads and uploads.pins else None
        self._on_host: torch.Tensor | None = None
        self._on_device: torch.Tensor | None = None
        self.latest: Future[None] | None = None

    def submit(self, task: Callable[[], None]) -> Future[None]:
        """Tasks run in order. Once one has failed, the later ones fail with its error."""
        earlier = self.latest

        def run() -> None:
            if earlier:
                earlier.result()
            with torch.cuda.device(self.pinned_for or -1), torch.inference_mode():
                task()

        self.latest = self._thread.submit(run)
        return self.latest

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        """It grows to the largest round, since fresh memory for each costs more than the copy."""
        if self._on_host is None or len(self._on_host) < nbytes:
            self._on_host = None
            self._on_host = Buffer.of_size(_roomy(nbytes), self.pinned_for).tensor
        return self._on_host[:nbytes]

    def buffer(self, nbytes: int) -> torch.Tensor:
        """Memory that the group can carry."""
        if self._uploads is None:
            return self.host_buffer(nbytes)
        if self._on_device is None or len(self._on_device) < nbytes:
            self._on_device = None
            device = self._uploads.device
            self._on_device = torch.empty(_roomy(nbytes), dtype=torch.uint8, device=device)
            self._uploads.follow_caller()
        return self._on_device[:nbytes]

    def write(self, copies: Callable[[], None]) -> None:
        """Run copies into `buffer`, and wait until they have landed."""
        if self._uploads is None:
            copies()
        elif fence := self._uploads.submit(copies):
            fence.synchronize()

    def close(self) -> None:
        self._thread.close()
        if self._uploads:
            self._uploads.drain()
        self.latest = self._on_host = self._on_device = None


class Lanes:
    """Two take turns: while one's round travels, the other places the last and packs the next.

    All exchanges of a session share them. Always `close`.
    """

    def __init__(self, channel: Channel) -> None:
        uploads = None if channel.is_host else queues.queue_for(channel.device)
        self.current, self._other = Lane(uploads), Lane(uploads)

    def take_turn(self) -> Lane:
        self.current, self._other = self._other, self.current
        return self.current

    def finish(self) -> None:
        """Wait for all tasks, and raise the error of one that failed."""
        for lane in (self._other, self.current):
            if lane.latest:
                lane.latest.result()

    def reset(self) -> None:
        """Wait for all tasks, and forget their errors."""
        for lane in (self._other, self.current):
            wait([lane.latest] if lane.latest else [])
            lane.latest = None

    def close(self) -> None:
        self._other.close()
        self.current.close()


def _roomy(nbytes: int) -> int:
    """Up to an eighth more, so that rounds of about the same size fit one buffer."""
    return nbytes + -nbytes % (1 << max(0, nbytes.bit_length() - 4))
