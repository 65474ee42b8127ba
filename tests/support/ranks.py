"""Real processes in a group, which stay up from one test to the next. They need only torch."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback

# Ranks are forked from a process that has done the slow imports once.
SLOW_IMPORTS = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
multiprocessing.set_forkserver_preload(SLOW_IMPORTS)


def _serve(rank, size, backend, gpu, rendezvous, timeout_s, dumps, pipe):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    if gpu is not None:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        torch.cuda.set_device(gpu)
    timeout = datetime.timedelta(seconds=timeout_s)
    dist.init_process_group(backend, f"file://{rendezvous}", timeout, size, rank)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        try:
            result = function(*arguments)
        except Exception as error:
            result = error
            error.add_note(traceback.format_exc())
        pipe.send_bytes(dumps(result))


class Ranks:
    """`gpus` has the index of each rank's current device."""

    timeout_s = 180
    dumps = staticmethod(pickle.dumps)

    def __init__(self, size, backend="gloo", gpus=None):
        self.size, self.is_broken = size, False
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        # If an import has so much as asked about CUDA, a forked child cannot use it.
        context = multiprocessing.get_context("spawn" if gpus else "forkserver")
        shared = f"{self._folder.name}/rendezvous", self.timeout_s, self.dumps
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = rank, size, backend, gpus[rank] if gpus else None, *shared, theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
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
            pipe.send_bytes(self.dumps((function, arguments)))
        return [self._receive(rank) for rank in range(self.size)]

    def run(self, function, *arguments):
        results = self.outcomes(function, *arguments)
        for result in results:
            if isinstance(result, Exception):
                self.is_broken = True
                raise result
        return results

    def _receive(self, rank):
        if not self._pipes[rank].poll(self.timeout_s):
            self.is_broken = True
            raise TimeoutError(f"rank {rank} hangs")
        try:
            return pickle.loads(self._pipes[rank].recv_bytes())
        except EOFError:
            self.is_broken = True
            return None
