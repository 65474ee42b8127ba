"""Seeded damage to sample checkpoints, and the verdict on each result."""

import pickletools
import random
import warnings

import shardload
from tests.support import samples
from tests.support.cases import CASES, change
from tests.support.compare import assert_same

_CASES = ["adam", "views", "containers", "sparse_compressed", "quant_per_channel", "be_float32"]
_CASES += ["nested_tensor", "parameter", "zip64_fields", "legacy_adam", "legacy_sparse_coo"]
_WHOLLY_CHECKED = ("torch", "deflated", "ranks", "zero2", "zero3")
_VALUE_OPCODES = {"BININT1", "BININT2", "BINUNICODE", "BINGET", "NONE", "TUPLE", "TUPLE1", "TUPLE2"}
_VALUE_OPCODES |= {"SETITEM", "SETITEMS", "APPEND", "APPENDS"}
_VALUES = [b"K\0", b"K\1", b"K\2", b"K\x09", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"N"]
_VALUES += [b"]", b"}", b")", b"\x88", b"K\3\x85", b"]K\1a", b"X\1\0\0\0a", b"G\x7f\xf0" + bytes(6)]
_EDGES = [b"\0", b"\xff", b"\x7f", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(8)]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        at, size = rng.randrange(len(data) or 1), rng.choice([1, 2, 4, 8, 64])
        match rng.choice(["flip"] * 4 + ["edge", "edge", "noise", "cut", "drop", "copy"]):
            case "flip" if data:
                data[at] ^= 1 << rng.randrange(8)
            case "edge":
                edge = rng.choice(_EDGES)
                data[at : at + len(edge)] = edge
            case "noise":
                data[at : at + size] = rng.randbytes(size)
            case "cut":
                del data[at:]
            case "drop":
                del data[at : at + size]
            case "copy":
                origin = rng.randrange(len(data) or 1)
                data[at:at] = data[origin : origin + size]
    return bytes(data)


def change_a_value(pickled, rng):
    """The result is still a pickle, so it reaches the code that gives its values a meaning."""
    ops = list(pickletools.genops(pickled))
    at = rng.choice([at for at, (op, _, _) in enumerate(ops) if op.name in _VALUE_OPCODES])
    stop = ops[at + 1][2]
    # POP discards what the opcode made, and the memo takes the new value in its place.
    return pickled[:stop] + b"0" + rng.choice(_VALUES) + pickled[stop:]


class Mutator:
    def __init__(self, folder):
        self._subjects = []  # the path to load, and whether all of its bytes have a checksum
        for kind in samples.FORMATS:
            path = samples.write(kind, folder / kind)
            self._subjects.append((path, kind in _WHOLLY_CHECKED))
        for name in _CASES:
            (folder / name).mkdir()
            (path := folder / name / "model.pt").write_bytes(CASES[name].data)
            self._subjects.append((path, not name.startswith("legacy")))

    def run(self, seed):
        """Returns "loaded" or "refused". Any other outcome raises."""
        rng = random.Random(seed)
        path, is_checked = rng.choice(self._subjects)
        inside = (path if path.is_dir() else path.parent).rglob("*")
        victim = rng.choice(sorted(file for file in inside if file.is_file()))
        intact = victim.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            original = shardload.load(path)
            # A bad pickle under a right CRC.
            if is_checked and victim.suffix == ".pt" and rng.random() < 0.3:
                edit = rng.choice([mutate, change_a_value])
                damaged, is_checked = change(intact, "data.pkl", lambda b: edit(b, rng)), False
            else:
                damaged = mutate(intact, rng)
            victim.write_bytes(damaged)
            try:
                loaded = shardload.load(path)
            except shardload.ShardloadError:
                return "refused"
            except FileNotFoundError:  # an index whose shard's name was hit
                if not victim.name.endswith((".metadata", ".json")):
                    raise
                return "refused"
            finally:
                victim.write_bytes(intact)
        if is_checked:
            assert_same(loaded, original)
        return "loaded"
