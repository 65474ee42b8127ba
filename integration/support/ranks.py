"""Real processes in a gloo group, which stay up from one test to the next."""

import datetime
import multiprocessing
import pickle
import tempfile
import traceback

from ray import cloudpickle

_TIMEOUT_S = 180

# Ranks are forked from a process that has done the slow imports once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "ray.cloudpickle",
        "s3fs",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
    ]
)


def _serve(rank, size, rendezvous, pipe):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_TIMEOUT_S)
    dist.init_process_group("gloo", f"file://{rendezvous}", timeout, size, rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
            error.add_note(traceback.format_exc())
        pipe.send_bytes(cloudpickle.dumps(result))


class Ranks:
    def __init__(self, size):
        self.size, self.is_broken = size, False
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = rank, size, f"{self._folder.name}/rendezvous", theirs
            self._processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def outcomes(self, function, *arguments):
        """By rank, what `function` returned or raised. None for a rank that died."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps((function, arguments)))
        return [self._receive(rank) for rank in range(self.size)]

    def run(self, function, *arguments):
        results = self.outcomes(function, *arguments)
        for result in results:
            if isinstance(result, Exception):
                self.is_broken = True
                raise result
        return results

    def _receive(self, rank):
        if not self._pipes[rank].poll(_TIMEOUT_S):
            self.is_broken = True
            raise TimeoutError(f"rank {rank} hangs")
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except EOFError:
            self.is_broken = True
            return None
