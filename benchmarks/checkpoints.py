"""The benchmark's checkpoints, and a digest that shows whether a loader got them right."""

import math
import zipfile
from unittest import mock

import numpy as np
import torch
from zlib_ng import zlib_ng


def transformer_shapes(width, layers, vocabulary):
    """Named and proportioned as Llama's weights are."""
    inner = width * 11 // 4
    shapes = {"embed.weight": (vocabulary, width)}
    for layer in range(layers):
        own = dict.fromkeys(("q", "k", "v", "o"), (width, width))
        own |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        own |= {"norm1": (width,), "norm2": (width,)}
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in own.items()}
    return shapes | {"norm.weight": (width,), "head.weight": (vocabulary, width)}


def shapes_for(gigabytes):
    """At 1 GB, 291 tensors."""
    return transformer_shapes(1024, 32 * gigabytes, 45_000 * gigabytes)


def weights(gigabytes=1):
    noise = np.random.SFC64(0)

    def random(shape):
        bits = noise.random_raw(math.prod(shape) // 4).view(np.int16)
        bits &= 0x3FFF  # finite
        return torch.from_numpy(bits.reshape(shape)).view(torch.bfloat16)

    return {name: random(shape) for name, shape in shapes_for(gigabytes).items()}


def model(device="cpu"):
    """A module with the 1 GB file's parameters, whose memory has all been touched."""
    root = torch.nn.Module()
    for name, shape in shapes_for(1).items():
        module = root
        for part in name.split(".")[:-1]:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.weight = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16, device=device))
    return root


def many_tensors(count=100_000):
    return {f"layers.{n // 10}.w{n % 10}": torch.full((16, 16), float(n)) for n in range(count)}


def save_big_endian(state, path):
    """As torch.save would on a big-endian host, for 2-byte elements."""
    swapped = {
        name: torch.from_numpy(tensor.view(torch.int16).numpy().byteswap()).view(tensor.dtype)
        for name, tensor in state.items()
    }
    with mock.patch("sys.byteorder", "big"):
        torch.save(swapped, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.read(f"{path.stem}/byteorder") == b"big"


def digest(state):
    crc = 0
    for name in sorted(state):
        tensor = state[name].detach().cpu().contiguous()
        crc = zlib_ng.crc32(f"{name}{tensor.shape}{tensor.dtype}".encode(), crc)
        crc = zlib_ng.crc32(tensor.view(torch.uint8).numpy(), crc)
    return crc
