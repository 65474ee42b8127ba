"""Short training runs of real DeepSpeed, on CPUs: python -m hosts.deepspeed.runs FOLDER

Beside each run's folder NAME, `NAME.pt` holds the weights that DeepSpeed says it has.
"""

import importlib
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

BF16 = {"bf16": {"enabled": True}}
# By name: ZeRO's settings, and the rest of the config.
SETTINGS = {
    "stage1": ({"stage": 1}, {}),
    "stage1-bf16": ({"stage": 1}, BF16),
    "stage1-fp32-grads": ({"stage": 1}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2": ({"stage": 2}, {}),
    "stage2-bf16-aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, BF16),
    "stage2-offload": (
        {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        {**BF16, "zero_force_ds_cpu_optimizer": False},
    ),
    "stage3": ({"stage": 3, "stage3_param_persistence_threshold": 0}, {}),
    "stage3-bf16-subgroups": ({"stage": 3, "sub_group_size": 30}, BF16),
}
WORLDS = (2, 3)


class Network(nn.Module):
    """Odd sizes, with buffers, a tie and, if asked, a frozen layer."""

    def __init__(self, frozen):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 7), nn.Linear(7, 11)
        self.conv = nn.Conv1d(7, 5, 3, padding=1)
        self.middle, self.last = nn.Linear(5, 3), nn.Linear(3, 7)
        self.gain = nn.Parameter(torch.ones(1))
        self.head.weight = self.embed.weight
        self.middle.requires_grad_(not frozen)
        self.register_buffer("scale", torch.rand(7).bfloat16())
        self.register_buffer("count", torch.tensor(2**40 + 1))

    def forward(self, tokens):
        hidden = self.conv(self.embed(tokens).mT).mT
        return (self.head(self.last(self.middle(hidden))) * self.gain).float().square().mean()


class Wide(nn.Sequential):
    """Just over 100 MB in fp32."""

    def __init__(self):
        super().__init__(*(nn.Linear(1801, 1801) for _ in range(8)))

    def forward(self, tokens):
        return super().forward(tokens.float().mean().expand(1801)).square().mean()


def has_frozen(name):
    return not name.startswith("stage1") or name == "stage1-bf16"


def _start(model, zero, config, groups=None, **options):
    import deepspeed

    trained = [p for p in model.parameters() if p.requires_grad]
    groups = groups or [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    buckets = {"reduce_bucket_size": 4_000_000, "allgather_bucket_size": 4_000_000}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero | buckets, **config}
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, **options)[0]


def _train(folder, model, zero, config, steps=2):
    from deepspeed.utils import safe_get_full_fp32_param
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine = _start(model, zero, config)
    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        engine.backward(engine(torch.randint(11, (4, 6))))
        engine.step()
        engine.save_checkpoint(folder)
    if "fp32-grads" in folder.name:  # which zero_to_fp32 refuses
        named = model.named_parameters(remove_duplicate=False)
        weights = {name: safe_get_full_fp32_param(parameter) for name, parameter in named}
        weights |= {"scale": model.scale.float(), "count": model.count}
    dist.barrier()
    if dist.get_rank() == 0:
        if "fp32-grads" not in folder.name:
            weights = get_fp32_state_dict_from_zero_checkpoint(folder)
        torch.save({name: tensor.detach() for name, tensor in weights.items()}, f"{folder}.pt")
    engine.destroy()


class _TensorParallel:
    """Megatron's `mpu`, for a world that is all one model."""

    def __init__(self):
        alone = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
        self.get_data_parallel_group = lambda: alone[dist.get_rank()]
        self.get_data_parallel_rank, self.get_data_parallel_world_size = lambda: 0, lambda: 1
        self.get_model_parallel_group = lambda: dist.group.WORLD
        self.get_model_parallel_rank = dist.get_rank
        self.get_model_parallel_world_size = dist.get_world_size


def _save_other_layouts(root):
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
    from deepspeed.pipe import PipelineModule

    experts = nn.Sequential(nn.Linear(4, 4), MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2))
    everything = {"params": list(experts.parameters()), "name": "all"}
    groups = split_params_into_different_moe_groups_for_optimizer(everything)
    _start(experts, {"stage": 2}, {}, groups).save_checkpoint(root / "expert")
    _start(Network(False), {"stage": 1}, {}, mpu=_TensorParallel()).save_checkpoint(root / "tensor")
    stages = PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], num_stages=2)
    _start(stages, {"stage": 1}, {}).save_checkpoint(root / "pipeline")


def _rank(rank, world, root):
    import deepspeed

    warnings.simplefilter("ignore")
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world)}
    dist.init_process_group("gloo", f"file://{root}/.{world}", rank=rank, world_size=world)
    deepspeed.init_distributed("gloo")
    for name, (zero, config) in SETTINGS.items():
        torch.manual_seed(0)
        _train(root / f"{name}-on-{world}", Network(has_frozen(name)), zero, config)
    if world == 2:
        for stage in (2, 3):
            _train(root / f"wide-stage{stage}", Wide(), {"stage": stage}, {}, steps=1)
        _save_other_layouts(root)


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    # It needs a compiler, and over a minute.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    for size in WORLDS:
        arguments = size, Path(sys.argv[1])
        torch.multiprocessing.start_processes(_rank, arguments, size, start_method="fork")
