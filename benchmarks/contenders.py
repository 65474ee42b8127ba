"""Each contender does its imports and makes its client, then returns the call to be timed."""

import ctypes
import importlib
import os
import re
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import torch

from benchmarks import checkpoints

MIB = 1 << 20


class Source(NamedTuple):
    uri: str
    options: dict
    size: int

    def filesystem(self):
        import fsspec

        fs, path = fsspec.url_to_fs(self.uri, **self.options)
        fs.info(path)
        return fs, path

    def export_credentials(self):
        os.environ.update(
            AWS_ACCESS_KEY_ID=self.options["key"],
            AWS_SECRET_ACCESS_KEY=self.options["secret"],
            AWS_REGION="us-east-1",
            AWS_ENDPOINT_URL=self.options["endpoint_url"],
        )
        if bundle := self.options["client_kwargs"].get("verify"):
            os.environ.update(AWS_CA_BUNDLE=bundle, SSL_CERT_FILE=bundle)


def _touched(state):
    """A mapped tensor is not in memory until its pages have been touched."""
    for tensor in state.values():
        tensor.view(-1).view(torch.uint8)[::4096].sum()
    return state


def private(name):
    """A private class or function of shardload, wherever this checkout keeps it."""
    import shardload

    top = Path(shardload.__file__).parent
    defines = re.compile(rf"(?m)^(class|def) {name}\b").search
    [path] = (path for path in top.rglob("*.py") if defines(path.read_text()))
    module = ".".join(path.relative_to(top.parent).with_suffix("").parts)
    return getattr(importlib.import_module(module), name)


def _shardload_ready(source):
    import shardload

    location = private("Location").of(source.uri, source.options)
    location.connect(shardload.Config()).close()
    return shardload.load, shardload.verify


def shardload_load(source, mmap=False, map_location=None):
    load, _ = _shardload_ready(source)
    finish = _touched if mmap else dict
    return lambda: finish(load(source.uri, map_location, storage_options=source.options, mmap=mmap))


def _copying(pairs):
    """The call that copies each of `pairs()` into a model that exists."""
    state = checkpoints.model().state_dict()

    def fill():
        for name, tensor in pairs():
            state[name].copy_(tensor)
        return state

    return fill


def _filling(load):
    """The call in which `load(model)` fills a model that exists."""
    model = checkpoints.model()
    state = model.state_dict()

    def fill():
        load(model)
        return state

    return fill


def shardload_into(source):
    from shardload import load_into

    _shardload_ready(source)
    return _filling(lambda model: load_into(model, source.uri, storage_options=source.options))


def shardload_stream_into(source):
    from shardload import stream

    _shardload_ready(source)
    return _copying(lambda: stream(source.uri, storage_options=source.options))


def shardload_verify(source):
    _, verify = _shardload_ready(source)
    return lambda: (
        source.size * (verify(source.uri, storage_options=source.options).checksum == "verified")
    )


def shardload_plan(source):
    import shardload

    manifest, plan = shardload.inspect(source.uri), shardload.plan
    return lambda: source.size * (sum(plan(manifest, 1024).bytes_per_rank) == manifest.nbytes)


def torch_load(source, mmap=False, **opening):
    if not source.options:
        return lambda: (_touched if mmap else dict)(torch.load(source.uri, mmap=mmap))
    fs, path = source.filesystem()
    return lambda: torch.load(fs.open(path, **opening))


def torch_into(source, mmap=False, **opening):
    if not source.options:
        return _filling(lambda model: model.load_state_dict(torch.load(source.uri, mmap=mmap)))
    load = torch_load(source, **opening)
    return _filling(lambda model: model.load_state_dict(load()))


def safetensors_into(source, **opening):
    from safetensors import safe_open

    def pairs():
        with safe_open(source.uri, "pt", **opening) as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)

    return _copying(pairs)


def safetensors_load(source, **loading):
    import safetensors.torch

    if source.options:
        fs, path = source.filesystem()
        return lambda: safetensors.torch.load(fs.cat_file(path))
    if loading:
        return lambda: safetensors.torch.load_file(source.uri, **loading)
    return lambda: {k: v.clone() for k, v in safetensors.torch.load_file(source.uri).items()}


def s3torchconnector_load(source, **settings):
    from s3torchconnector import S3Checkpoint, S3ClientConfig

    source.export_credentials()
    config = S3ClientConfig(force_path_style=True, **settings)
    checkpoint = S3Checkpoint("us-east-1", source.options["endpoint_url"], config)
    checkpoint.reader(source.uri).seek(0, os.SEEK_END)  # starts the client
    return lambda: torch.load(checkpoint.reader(source.uri))


def _runai_pairs(source, settings):
    os.environ.update({f"RUNAI_STREAMER_{name}": str(value) for name, value in settings.items()})
    if source.options:
        source.export_credentials()
        os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
        import runai_model_streamer_s3  # noqa: F401
    from runai_model_streamer import SafetensorsStreamer

    streamer = SafetensorsStreamer().__enter__()

    def pairs():
        streamer.stream_file(source.uri)
        return streamer.get_tensors()

    return pairs


def runai_load(source, **settings):
    pairs = _runai_pairs(source, settings)
    return lambda: dict(pairs())


def runai_into(source, **settings):
    return _copying(_runai_pairs(source, settings))


def _compiled(name):
    with tempfile.TemporaryDirectory() as folder:
        code, built = Path(__file__).with_name(name), f"{folder}/built.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", code, "-o", built, "-lssl"], check=True)
        return ctypes.CDLL(built)


def native_loop(source, connections, tuned=True):
    """The limit: one request on each socket, and the bytes thrown away unchecked, in C."""
    if source.uri.startswith("s3://"):
        options = {**source.options, "config_kwargs": {"signature_version": "s3v4"}}
        fs, path = source._replace(options=options).filesystem()
        url = urlsplit(fs.sign(path))
    else:
        fs, path = source.filesystem()
        url = urlsplit(fs.url(path))
    loop = _compiled("native_loop.c")
    loop.new_context.restype, loop.drain.restype = ctypes.c_void_p, ctypes.c_long
    context = ctypes.c_void_p(loop.new_context() if url.scheme == "https" else None)

    def read(index):
        start, stop = (source.size * n // connections for n in (index, index + 1))
        head = f"Host: {url.netloc}\r\nRange: bytes={start}-{stop - 1}"
        request = f"GET {url.path}?{url.query} HTTP/1.1\r\n{head}\r\n\r\n".encode()
        with socket.create_connection((url.hostname, url.port)) as sock:
            return loop.drain(sock.fileno(), context, tuned, request, ctypes.c_long(stop - start))

    return lambda: sum(ThreadPoolExecutor(connections).map(read, range(connections)))
