"""Coverage-guided fuzzing: python -m fuzz.parsers TARGET [libFuzzer flags]

Any exception but a ShardloadError is a finding. So is a crash, a hang or a large allocation.
"""

import contextlib
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["shardload"]):
    import shardload
    from shardload import load

from tests.support import samples
from tests.support.cases import CASES, change

# By target: the sample format, and which of its files the fuzzer writes.
TARGETS = {
    "zip": ("torch", "model.pt"),
    "deflated": ("deflated", "model.pt"),
    "pickle": ("torch", "model.pt"),
    "legacy": ("legacy", "model.pt"),
    "safetensors": ("safetensors", "model.safetensors"),
    "index": ("safetensors-shards", "model.safetensors.index.json"),
    "dcp": ("dcp", ".metadata"),
    "dcp-rank-metadata": ("dcp-no-collectives", "__0.metadata"),
    "dcp-data": ("dcp-safetensors", "__0_0.distcp"),
    "dcp-hf": ("dcp-hf", "shard-00001-model-00001-of-00001.safetensors"),
    "latest": ("zero2", "latest"),
    "zero-model": ("zero2", "global_step2/mp_rank_00_model_states.pt"),
    "zero-optimizer": ("zero3", "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    "ranks": ("ranks", "model_world_size_3_rank_1.pt"),
    "paddle": ("paddle", "model.pdiparams"),
    "paddle-json": ("paddle", "model.json"),
    "paddle-protobuf": ("paddle", "model.pdmodel"),
}
# The fuzzer writes these files' pickles, and the CRCs are made right.
_REZIPPED = ("zero-model", "zero-optimizer", "ranks")
_NAME_OTHER_FILES = ("index", "dcp", "dcp-rank-metadata")
_PICKLES = ["adam", "containers", "sparse_compressed", "quant_per_channel", "nested_tensor"]
_PICKLES += ["parameter", "conj_neg", "meta", "bare_storage", "protocol5", "whole_module_trusted"]


def _seeds(target, victim):
    if target == "pickle":
        for at, name in enumerate(_PICKLES):
            victim.write_bytes(CASES[name].data)
            yield bytes([at]) + zipfile.ZipFile(victim).read("archive/data.pkl")
    elif target in _REZIPPED:
        yield zipfile.ZipFile(victim).read(f"{victim.stem}/data.pkl")
    elif target == "paddle-protobuf":
        victim.with_suffix(".json").unlink()
        yield samples.paddle_program(samples.weights())
    else:
        yield victim.read_bytes()
    if target == "legacy":
        yield from (case.data for name, case in CASES.items() if name.startswith("legacy_"))


def main(target, flags):
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        kind, name = TARGETS[target]
        path, victim = samples.write(kind, Path(folder)), Path(folder, name)
        corpus = Path(__file__).with_name("corpus") / target
        corpus.mkdir(parents=True, exist_ok=True)
        for at, seed in enumerate(_seeds(target, victim)):
            (corpus / f"seed-{at}").write_bytes(seed)
        allowed = (shardload.ShardloadError, *([FileNotFoundError] * (target in _NAME_OTHER_FILES)))
        intact = victim.read_bytes() if target in _REZIPPED else None

        def attempt(data):
            if target == "pickle" and data:  # the first byte picks the records; CRCs are made right
                records = CASES[_PICKLES[data[0] % len(_PICKLES)]].data
                data = change(records, "data.pkl", lambda _: data[1:])
            elif intact:
                data = change(intact, "data.pkl", lambda _: data)
            victim.write_bytes(data)
            with contextlib.suppress(*allowed):
                shardload.inspect(path, weights_only=False)
                load(path)

        limits = ["-timeout=10", "-malloc_limit_mb=512", f"-artifact_prefix={corpus.parent}/"]
        atheris.Setup([sys.argv[0], *limits, *flags, str(corpus)], attempt)
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    main(sys.argv[1], sys.argv[2:])
