"""Makes the CPU behave as a GPU does: copies go through the ring, and finish late."""

import threading
from unittest import mock

from shardload._distributed.channel import Channel
from shardload._memory import queues


class LateQueue(queues.CopyQueue):
    """Like a stream that is far behind: it copies only when made to, and in order."""

    submitted = 0

    def __init__(self, device):
        super().__init__(device)
        self.is_host, self.waiting, self._lock = False, [], threading.Lock()

    def submit(self, copies):
        LateQueue.submitted += 1
        self.waiting.append(copies)
        return LateFence(self, copies)

    def step(self):
        with self._lock:
            if self.waiting:
                try:
                    self.waiting[0]()
                finally:  # only now has its fence passed
                    del self.waiting[0]

    def drain(self):
        while self.waiting:
            self.step()


class LateFence:
    def __init__(self, queue, copies):
        self._queue, self._copies = queue, copies

    def query(self):
        return self._copies not in self._queue.waiting

    def synchronize(self):
        while not self.query():
            self._queue.step()


def like_a_gpu(device):
    """A patch that makes copies late if `device` is the CPU, and leaves a real GPU alone."""
    return mock.patch.object(
        queues, "queue_for", LateQueue if device == "cpu" else queues.queue_for
    )


def like_nccl(device):
    """With `like_a_gpu`: a patch that makes a group on the CPU take its bytes by late uploads."""
    return mock.patch.object(Channel, "is_host", False if device == "cpu" else Channel.is_host)
