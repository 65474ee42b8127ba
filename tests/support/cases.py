"""Small checkpoints, ordinary and broken, each with what a loader must do with it."""

import argparse
import collections
import io
import re
import warnings
import zipfile
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.utils.serialization import config

TRUSTED = {"weights_only": False}
CASES = {}


class Case(NamedTuple):
    data: bytes
    cause: str | None  # a pattern for the refusal; None if the file must load
    oracle: str  # the case whose torch.load it must equal
    kwargs: dict

    def expected(self):
        return torch.load(io.BytesIO(CASES[self.oracle].data), **self.kwargs)


def add(name, data, cause=None, oracle=None, **kwargs):
    data = data if isinstance(data, bytes) else save(data)
    CASES[name] = Case(data, cause, oracle or name, {"weights_only": True, **kwargs})


def save(obj, legacy=False, **kwargs):
    buffer = io.BytesIO()
    torch.save(obj, buffer, _use_new_zipfile_serialization=not legacy, **kwargs)
    return buffer.getvalue()


def rezip(data, edit=None, root="archive/", method=0, order=1, extra=(), comment=b""):
    """Repack with zipfile. edit(record, body) gives the new body, or None to drop it."""
    out, source = io.BytesIO(), zipfile.ZipFile(io.BytesIO(data))
    records = [(n.split("/", 1)[1], source.read(n)) for n in source.namelist()]
    with zipfile.ZipFile(out, "w") as target:
        target.comment = comment
        for name, body in records[::order]:
            body = edit(name, body) if edit else body
            if body is not None:
                target.writestr(zipfile.ZipInfo(root + name), body, method)
        for name, body in extra:
            target.writestr(zipfile.ZipInfo(name), body)
    return out.getvalue()


def change(data, record, edit):
    return rezip(data, lambda name, body: edit(body) if name == record else body)


def big_endian(data, width):
    swapped = change(data, "data/0", lambda b: np.frombuffer(b, f"u{width}").byteswap().tobytes())
    return change(swapped, "byteorder", lambda _: b"big")


def flip(data, needle):
    at = data.index(needle)
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


def dtypes():
    for dtype in sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str):
        name = str(dtype).removeprefix("torch.")
        if re.fullmatch(r"q.*|u?int[1-7]", name):  # quantized: below; sub-byte: can't be saved
            continue
        raw = torch.arange(96, dtype=torch.uint8)
        data = save((raw % 2 if name == "bool" else raw).view(dtype).view(2, -1))
        add(f"dtype_{name}", data)
        if (width := dtype.itemsize // (2 if dtype.is_complex else 1)) > 1:
            add(f"be_{name}", big_endian(data, width), oracle=f"dtype_{name}")
    x = torch.rand(4, 4)
    for name in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4"):
        add(f"quant_{name}", torch.quantize_per_tensor(x, 0.1, 1, getattr(torch, name)))
    zeros = torch.zeros(4, dtype=torch.long)
    add("quant_per_channel", torch.quantize_per_channel(x, x[0] + 0.1, zeros, 0, torch.qint8))
    add("be_qint32", big_endian(CASES["quant_qint32"].data, 4), oracle="quant_qint32")


def objects():
    x, z = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    model = torch.nn.Sequential(torch.nn.Linear(6, 3), torch.nn.BatchNorm1d(3))
    adam = torch.optim.Adam(model.parameters())
    model(x).square().sum().backward()
    adam.step()
    tagged = torch.nn.Parameter(x.clone())
    tagged.note = "attribute"
    views = {"t": x.t(), "row": x[2], "step": x[1:, ::2], "expand": x[0].expand(3, 6)}
    views["channels_last"] = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    nested = [(x, {1: None, (2, 3): b"\xff"}), {4}, 2**70, 1j, bytearray(b"a"), "\u6743"]
    both_formats = {
        "tied": {"same": x, "object": x, "storage": x.detach()},
        "views": views,
        "slice_of_large": torch.arange(4096.0)[4000:4004],
        "empty": {"a": torch.empty(0), "b": torch.empty(2, 0, 3), "view": x[:0], "after": z},
        "zero_d": {"f": torch.tensor(1.5), "view": x[1, 1]},
        "special_values": torch.tensor([float("nan"), float("inf"), -0.0, 1e-45]),
        "conj_neg": {"base": z, "conj": z.conj(), "neg": z.clone().conj().imag},
        "parameter": [torch.nn.Parameter(x), torch.nn.Parameter(z, False), tagged],
        "requires_grad": x.clone().requires_grad_(),
        "adam": {"model": model.state_dict(), "optimizer": adam.state_dict(), "epoch": 3},
        "containers": [nested, collections.Counter("aab"), x.shape, x.dtype, x.device],
        "no_tensors": {"step": 1},
        "sparse_coo": x.relu().to_sparse(),
        "uint16": torch.arange(6).to(torch.uint16),
    }
    for name, obj in both_formats.items():
        add(name, obj)
        add(f"legacy_{name}", save(obj, legacy=True), oracle=name)
    add("sparse_compressed", [x.to_sparse_csr(), x.to_sparse_csc(), x.to_sparse_bsr((2, 2))])
    add("nested_tensor", torch.nested.nested_tensor([x[0], x[1, :2]]))
    add("meta", {"meta": x.to("meta"), "real": x})
    add("bare_storage", x.untyped_storage())
    add("many_records", {f"w{i}": torch.tensor([i]) for i in range(120)})
    for name, obj, cause in (
        ("namespace", argparse.Namespace(lr=0.1), r"argparse\.Namespace"),
        ("numpy_scalar", np.float64(0.5), "numpy"),
        ("numpy_array", np.arange(3), "numpy"),
        ("whole_module", model, "Sequential"),
    ):
        add(f"{name}_refused", {"w": x, "extra": obj}, cause)
        add(f"{name}_trusted", {"w": x, "extra": obj}, **TRUSTED)
    for protocol in range(2, 6):
        for prefix in ("", "legacy_"):
            data = save(views, bool(prefix), pickle_protocol=protocol)
            add(f"{prefix}protocol{protocol}", data, "protocol" if protocol > 3 else None)
            add(f"{prefix}protocol{protocol}_trusted", data, **TRUSTED)
    script = io.BytesIO()
    torch.jit.save(torch.jit.trace(model.eval(), x), script)
    add("torchscript", script.getvalue(), "TorchScript")


def archives():
    state = {"w": torch.arange(1.0, 257.0), "b": torch.arange(7)}
    good, old, needle = save(state), save(state, legacy=True), state["w"][9:13].numpy().tobytes()
    add("plain", good)
    same = {
        "rezip_stored": rezip(good),
        "rezip_deflated": rezip(good, method=zipfile.ZIP_DEFLATED),
        "rezip_reversed": rezip(good, order=-1),
        "rezip_comment": rezip(good, comment=b"comment"),
        "rezip_longest_comment": rezip(good, comment=b"c" * 65535),
        "rezip_extra_records": rezip(good, extra=[("archive/data/", b""), ("archive/x", b"{}")]),
        "rezip_macosx": rezip(good, extra=[("__MACOSX/._archive", b"x")]),
        "root_non_ascii": rezip(good, root="\u7f51\u7edc \u00e9/"),
        "\u7f51\u7edc #1+[a]": good,
        "no_byteorder": change(good, "byteorder", lambda _: None),
        "trailing_zeros": good + bytes(512),
    }
    with mock.patch.object(zipfile, "ZIP64_LIMIT", 8):
        same["zip64_fields"] = rezip(good)
    with config.patch({"save.compute_crc32": False}):
        same["crc_disabled"] = save(state)
    with config.patch({"save.storage_alignment": 4096}):
        same["align_4096"] = save(state)
    appended = io.BytesIO(good)
    with zipfile.ZipFile(appended, "a") as target:
        target.writestr(zipfile.ZipInfo("archive/metadata.json"), b"{}")
    same["appended_record"] = appended.getvalue()
    for name, data in same.items():
        add(name, data, oracle="plain")
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        for name, data in (("cuda", save(state)), ("legacy_cuda", save(state, legacy=True))):
            add(f"{name}_refused", data, "map_location")
            add(f"{name}_mapped", data, oracle="plain", map_location="cpu")
    outer = io.BytesIO()
    with zipfile.ZipFile(outer, "w") as target:
        target.writestr(zipfile.ZipInfo("model.pt"), good)
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)
    for name, data, cause in (
        ("zero_bytes", b"", "empty"),
        ("lfs_pointer", pointer, "git.?lfs"),
        ("html_page", b"<!DOCTYPE html><html>Sign in</html>", "HTML"),
        ("xml_error", b'<?xml version="1.0"?><Error><Code>ExpiredToken</Code></Error>', "XML"),
        ("truncated_half", good[: len(good) // 2], "truncated"),
        ("truncated_one_byte", good[:-1], "truncated"),
        ("truncated_10k", CASES["many_records"].data[:10000], "truncated"),
        ("legacy_truncated", old[:-9], "truncated"),
        ("zip_of_checkpoint", outer.getvalue(), r"model\.pt"),
        ("rezip_no_root", rezip(good, root=""), "folder|directory"),
        ("rezip_bzip2", rezip(good, method=zipfile.ZIP_BZIP2), "compression"),
        ("record_missing", change(good, "data/0", lambda _: None), "data/0"),
        ("record_short", change(good, "data/0", lambda b: b[:-8]), "data/0"),
        ("record_long", change(good, "data/0", lambda b: b + bytes(8)), "data/0"),
        ("byteorder_unknown", change(good, "byteorder", lambda _: b"middle"), "middle"),
        ("flipped_data_byte", flip(good, needle), "CRC"),
        ("flipped_pickle_byte", flip(good, b"wq\x01"), "CRC"),
        ("zeroed_range", good.replace(needle, bytes(16)), "CRC"),
    ):
        add(name, data, cause, oracle="plain")
    add("flipped_crc_disabled", flip(same["crc_disabled"], needle))  # no checksum: undetectable
    add("legacy_flipped", flip(old, needle))  # likewise


with warnings.catch_warnings(), torch.random.fork_rng([]):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    dtypes()
    objects()
    archives()

LOADABLE = [name for name, case in CASES.items() if case.cause is None]
REFUSED = [name for name, case in CASES.items() if case.cause is not None]
