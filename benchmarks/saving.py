"""Two gloo ranks save an FSDP2 model to MinIO, each connection at a bucket's rate."""

import contextlib
import fcntl
import functools
import io
import os
import re
import socket
import ssl
import threading
import time
import urllib.request
from urllib.parse import urlsplit

import s3fs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

import shardload
from benchmarks import checkpoints
from benchmarks.contenders import Source
from benchmarks.measuring import in_fresh_process, measure, take_turns, warm_memory
from benchmarks.sections import Section
from benchmarks.sharded import on_two_ranks
from shardload._demo.store import BYTES_PER_S
from tests.support import minio

_STEP_BYTES = 1 << 20


class Throttle(contextlib.AbstractContextManager):
    """A relay to `url` that paces what each connection sends. The kernel moves the bytes."""

    def __init__(self, url):
        self._server = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._behind = urlsplit(url)
        self.url = f"{self._behind.scheme}://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._server.accept()[0]
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with client, socket.create_connection(("127.0.0.1", self._behind.port)) as store:
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (
                answers := threading.Thread(target=_pump, args=(store, client, 0), daemon=True)
            ).start()
            _pump(client, store, BYTES_PER_S)
            answers.join()


def _pump(origin, target, bytes_per_s):
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _STEP_BYTES)
    due = 0.0
    with contextlib.suppress(OSError):
        while left := os.splice(origin.fileno(), writing, _STEP_BYTES):
            if bytes_per_s:  # a pause earns no more than one step
                due = max(due, time.monotonic() - _STEP_BYTES / bytes_per_s) + left / bytes_per_s
                time.sleep(max(0.0, due - time.monotonic()))
            while left:
                left -= os.splice(reading, target.fileno(), left)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(reading)
    os.close(writing)


def _model(path):
    root, mesh = checkpoints.model("meta"), init_device_mesh("cpu", (2,))
    fully_shard(root, mesh=mesh).to_empty(device="cpu")
    whole = torch.load(path, mmap=True)
    for name, tensor in root.state_dict().items():
        tensor.copy_(distribute_tensor(whole[name], mesh, tensor.placements, src_data_rank=None))
    return root


def _ours(model, target):
    save = functools.partial(shardload.save, storage_options=target.options)
    save({}, f"{target.uri}-warm")  # the imports and the client, as for the others
    return lambda: save(model.state_dict(), target.uri)


def _dcp(model, target):
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageWriter

    target.export_credentials()
    config = S3ClientConfig(force_path_style=True)

    def save(state, uri):
        dcp.save(state, storage_writer=S3StorageWriter("us-east-1", uri, config, thread_count=4))

    save({"a": torch.ones(1)}, f"{target.uri}-warm")
    return lambda: save(model.state_dict(), target.uri)


def _gather(model, target):
    (fs := s3fs.S3FileSystem(**target.options)).exists(target.uri)

    def save():
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        state = get_model_state_dict(model, options=options)
        if dist.get_rank() == 0:
            with fs.open(target.uri, "wb") as file:
                torch.save(state, file)

    return save


CONTENDERS = {
    "shardload": _ours,
    "dcp.save with s3torchconnector": _dcp,
    "Gather, and torch.save through s3fs": _gather,
}


def _received(options):
    context = ssl.create_default_context(cafile=options["client_kwargs"].get("verify"))
    url = f"{options['endpoint_url']}/minio/metrics/v3/api/requests"
    text = urllib.request.urlopen(url, context=context).read().decode()
    return sum(
        map(float, re.findall(r"(?m)^minio_api_requests_traffic_received_bytes\S* (\S+)", text))
    )


def _trial(contender, path, target):
    call = contender(_model(path), target)
    warm_memory(target.size)
    dist.barrier()
    return measure(call)[1]


def _digest(uri, options):
    with s3fs.S3FileSystem(**options).open(uri) as file:
        return checkpoints.digest(torch.load(io.BytesIO(file.read())))


def run(stage, repeats, *, tls):
    source = stage.source("disk", "1gb.pt")
    direct = stage.enter_context(minio.serve(stage.scratch / "minio", tls=tls))
    throttle, fs = (
        stage.enter_context(Throttle(direct["endpoint_url"])),
        s3fs.S3FileSystem(**direct),
    )
    target = Source("s3://bucket/saved/x.pt", direct | {"endpoint_url": throttle.url}, source.size)

    def once(contender, checkout):
        before = _received(direct)
        by_rank = on_two_ranks(stage, checkout, _trial, contender, source.uri, target)
        sent = _received(direct) - before
        if contender is _ours:
            assert in_fresh_process(_digest, target.uri, direct) == stage.digests["1gb.pt"]
        fs.invalidate_cache()
        for key in fs.find("bucket/saved"):
            fs.rm_file(key)
        os.sync()
        worst = {key: max(figures[key] for figures in by_rank) for key in by_rank[0]}
        worst["cpu_s"] = sum(figures["cpu_s"] for figures in by_rank)
        return {**worst, "sent_bytes": sent, "size": source.size}

    turns = {label: functools.partial(once, each) for label, each in CONTENDERS.items()}
    return take_turns(stage, repeats, turns)


SECTIONS = [
    Section(
        f"save-{name.lower()}",
        f"Saving FSDP2 from 2 ranks, throttled MinIO over {name}",
        functools.partial(run, tls=name == "HTTPS"),
        5,
        ("minio",),
        place=60,
    )
    for name in ("HTTP", "HTTPS")
]
