"""As much of a vLLM worker as runs without its compiled kernels: the config, groups and model."""

import json
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model, get_model_loader
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.argparse_utils import FlexibleArgumentParser


def config_for(model, settings=None, ranks=1, flags=()):
    """From a command line. Without `settings`, for vLLM's default loader."""
    flags = ["--dtype", "float32", *flags]
    flags += ["--model", str(model), "--tensor-parallel-size", str(ranks)]
    flags += ["--skip-tokenizer-init", "--enforce-eager"]
    if settings is not None:
        flags += ["--load-format", "shardload", "--model-loader-extra-config", json.dumps(settings)]
    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    with mock.patch.object(CpuPlatform, "check_and_update_config"):  # it insists on triton-cpu
        return EngineArgs.from_cli_args(parsed).create_engine_config()


@contextmanager
def as_a_worker(config):
    """In the default process group, which must exist."""
    with (
        set_current_vllm_config(config),
        mock.patch.object(torch.accelerator, "empty_cache"),  # as vLLM's CPU worker does
        # Repacking weights for oneDNN takes a compiled kernel.
        mock.patch("vllm.model_executor.layers.utils.dispatch_cpu_unquantized_gemm"),
    ):
        rank, size = dist.get_rank(), dist.get_world_size()
        distributed.init_distributed_environment(size, rank, local_rank=rank, backend="gloo")
        distributed.ensure_model_parallel_initialized(size, 1)
        yield


def model_of(config):
    with as_a_worker(config):
        return get_model(vllm_config=config)


def weights_of(model):
    return {name: parameter.data for name, parameter in model.named_parameters()}


def before_repacking(config, loader=None):
    """The weights of quantized layers and of experts, whose repacking takes compiled kernels."""
    loader = loader or get_model_loader(config.load_config)
    with as_a_worker(config):
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data.zero_()
        loader.load_weights(model, config.model_config)
    return weights_of(model)
