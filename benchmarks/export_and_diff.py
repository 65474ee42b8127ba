"""Peak memory of `export` and `diff` on a 3 GB Llama: python -m benchmarks.export_and_diff [DIR]

Its embedding and head are a third of it each, so that holding two tensors at once would show.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy
import torch

from benchmarks.measuring import in_fresh_process, measure

_MIB = 1 << 20
_LLAMA = {"vocab_size": 262_144, "hidden_size": 2048, "intermediate_size": 5632}
_LLAMA |= {"num_hidden_layers": 9, "num_attention_heads": 16, "tie_word_embeddings": False}


def _write(folder):
    import transformers

    config, noise = transformers.LlamaConfig(**_LLAMA), numpy.random.SFC64(0)
    with torch.device("meta"):
        blank = transformers.LlamaForCausalLM(config).state_dict()
    state = {}
    for name, tensor in blank.items():
        bits = noise.random_raw(tensor.numel() // 4).view(numpy.int16)
        bits &= 0x3FFF  # finite
        state[name] = torch.from_numpy(bits).view(torch.bfloat16).view(tensor.shape)
    config.save_pretrained(folder)
    torch.save(state, folder / "model.pt")
    return [tensor.nbytes for tensor in state.values()]


def _command(*arguments):
    from typer.testing import CliRunner

    from shardload._cli import diff, export  # noqa: F401 - imports are part of being idle
    from shardload._cli.app import app

    done, figures = measure(lambda: CliRunner().invoke(app, [*map(str, arguments), "--json"]))
    return done.exit_code, json.loads(done.stdout), figures


def _opens_in_transformers(source, out):
    import transformers

    opened = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    saved = torch.load(source, mmap=True)
    return opened.keys() == saved.keys() and all(torch.equal(opened[n], saved[n]) for n in saved)


def _flip_a_bit(path):
    """And rename the entry with its CRCs, or diff would call it damaged."""
    with path.open("r+b") as file:
        file.seek(file.read(64).index(b"shardload"))
        file.write(b"_")
        file.seek(at := path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 1]))


def main(root):
    source, out = root / "model.pt", root / "out"
    sizes = in_fresh_process(_write, root)
    print(f"{sum(sizes) / 1e9:.2f} GB; the largest tensor has {max(sizes) / _MIB:,.0f} MiB")

    def report(label, expected, *arguments):
        code, found, figures = in_fresh_process(_command, *arguments)
        assert code == expected, found
        print(f"{label}: {figures['peak_bytes'] / _MIB:,.0f} MiB above idle", flush=True)
        return found

    shards = report("export", 0, "export", source, out, "--max-shard-size", "1GB")["shards"]
    assert in_fresh_process(_opens_in_transformers, source, out)
    report("diff, equal", 0, "diff", source, out)
    _flip_a_bit(out / shards[0])
    [change] = report("diff, one bit changed", 1, "diff", source, out)["different"]
    assert change["values"]["differing"] == 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        main(Path(folder))
