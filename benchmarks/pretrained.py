"""A 1 GB Llama from a throttled bucket into Transformers, against downloading it first."""

import functools
import statistics
import tempfile
import time

import torch

from benchmarks import checkpoints
from benchmarks.measuring import in_fresh_process, measure, take_turns, warm_memory
from benchmarks.sections import Section
from shardload._base.config import MIB

FILES = ("config.json", "generation_config.json", "model.safetensors")


def write(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=45_000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=32
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for parameter in model.to(torch.bfloat16).to_empty(device="cpu").parameters():
        parameter.data.view(torch.int16).random_(0x3800, 0x4700)  # exact in float16 too
    model.save_pretrained(folder)


def ours(cls, storage_options, scratch, dtype):
    import s3fs  # noqa: F401 - imports are not timed, for any contender

    from shardload.transformers import from_pretrained

    return lambda: from_pretrained(
        cls, "s3://bucket/llama", storage_options=storage_options, dtype=dtype
    )


def download_first(cls, storage_options, scratch, dtype, connections):
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    def load():
        client = boto3.client(
            "s3",
            endpoint_url=storage_options["endpoint_url"],
            aws_access_key_id=storage_options["key"],
            aws_secret_access_key=storage_options["secret"],
            config=Config(max_pool_connections=connections),
            **storage_options["client_kwargs"],
        )
        transfer = TransferConfig(max_concurrency=connections, preferred_transfer_client="classic")
        for name in FILES:
            client.download_file("bucket", f"llama/{name}", f"{scratch}/{name}", Config=transfer)
        return cls.from_pretrained(scratch, dtype=dtype)

    return load


CONTENDERS = {
    "shardload": (ours, "auto"),
    "shardload, cast to float16": (ours, "float16"),
    "download on 10 connections, as `aws s3 cp` does": (download_first, "auto", 10),
    "download on 64 connections": (download_first, "auto", 64),
}


def trial(name, storage_options, began):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    contender, *settings = CONTENDERS[name]
    with tempfile.TemporaryDirectory() as scratch:
        # Transformers imports much on first use.
        tiny = LlamaConfig(vocab_size=9, hidden_size=64, intermediate_size=9, num_hidden_layers=1)
        LlamaForCausalLM(tiny).save_pretrained(f"{scratch}/tiny")
        AutoModelForCausalLM.from_pretrained(f"{scratch}/tiny")
        load = contender(AutoModelForCausalLM, storage_options, scratch, *settings)
        warm_memory(1200 * MIB, began)
        model, figures = measure(load)
        state = {key: tensor.half() for key, tensor in model.state_dict().items()}
        return figures | {"digest": checkpoints.digest(state)}


def run(stage, repeats):
    if not (folder := stage.bucket.folder / "llama").exists():
        in_fresh_process(write, folder)
    size = sum((folder / name).stat().st_size for name in FILES)

    def once(name, checkout):
        stage.nginx.take_counts()
        arguments = name, stage.nginx.storage_options, time.monotonic()
        return in_fresh_process(trial, *arguments, checkout=checkout) | stage.nginx.take_counts()

    turns = {name: functools.partial(once, name) for name in CONTENDERS}
    trials = take_turns(stage, repeats, turns)
    if len({one["digest"] for own in trials.values() for one in own}) != 1:
        raise AssertionError("the contenders loaded different models")

    def median(name, figure):
        return statistics.median(one[figure] for one in trials[name])

    return [
        {
            "Loader": name,
            "Seconds": f"{median(name, 'seconds'):.2f}",
            "Times shardload's": f"{median(name, 'seconds') / median('shardload', 'seconds'):.2f}",
            "CPU seconds": f"{median(name, 'cpu_s'):.2f}",
            # Transformers maps a local file, so those weights are in the page cache instead.
            "Peak above the model": f"{(median(name, 'peak_bytes') - size) / MIB:.0f} MiB"
            * name.startswith("shardload"),
            "Served": f"{median(name, 'bytes') / size:.3f}",
        }
        for name in turns
        if name in trials
    ]


SECTIONS = [
    Section("transformers", "`from_pretrained`: a 1 GB Llama over HTTPS", run, 3, ("nginx",))
]
