"""Runs of two steps, saved by the hosts' own code: python -m tests.support.step_folders FOLDER

Beside each run's folder NAME, `NAME.pt` holds the model's weights after the second step.
"""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from tests.support import kills

ROWS = [{"x": row} for row in torch.linspace(-1, 1, 16 * 6).view(16, 6)]


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        return {"loss": self.second(self.first(x.to(self.first.weight.dtype))).square().mean()}


class Position:
    """A data loader's state, as torchdata's StatefulDataLoader keeps it."""

    def state_dict(self):
        return {"_num_yielded": 2, "_sampler_iter_state": {"generator": torch.get_rng_state()}}

    def load_state_dict(self, state):
        raise NotImplementedError


def write_all(folder, module=__name__):
    subprocess.run([sys.executable, "-m", module, str(folder)], check=True)
    return folder


def save_reference(run, state):
    whole = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save({name: tensor.detach().clone() for name, tensor in whole.items()}, f"{run}.pt")


def train_with_trainer(run, **options):
    arguments = transformers.TrainingArguments(
        run,
        max_steps=2,
        save_steps=1,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(Network(), arguments, train_dataset=ROWS)
    trainer.train()
    return trainer.model


def new_accelerator(run, **options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    project = accelerate.utils.ProjectConfiguration(str(run), automatic_checkpoint_naming=True)
    return accelerate.Accelerator(project_config=project, **options)


def train_with_accelerate(accelerator, **saving):
    model = Network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(ROWS, 2)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(Position())
    for _, batch in zip(range(2), loader, strict=False):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        scheduler.step()
        accelerator.save_state(**saving)
        accelerator.wait_for_everyone()
    return accelerator.unwrap_model(model)


def _accelerate_fsdp(run, kind):
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    accelerator = new_accelerator(run, fsdp_plugin=plugin)
    save_reference(run, train_with_accelerate(accelerator).state_dict())


def _lightning(run, strategy="auto"):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Network()

        def configure_model(self):
            if strategy != "auto":
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(run, every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1 if strategy == "auto" else 2,
        strategy=strategy,
        callbacks=[saver],
        max_steps=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module := Module(), torch.utils.data.DataLoader(ROWS, 2))
    save_reference(run, module.state_dict())


def _verl(run):
    """The names are verl's, and the files are those of real FSDP ranks. verl itself needs GPUs."""
    model = fully_shard(Network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for step in (1, 2):
        model(ROWS[step]["x"])["loss"].backward()
        optimizer.step()
        actor = run / f"global_step_{step}" / "actor"
        (actor / "huggingface").mkdir(parents=True, exist_ok=True)
        extra = {"lr_scheduler": scheduler.state_dict(), "rng": {"cpu": torch.get_rng_state()}}
        states = {"model": model.state_dict(), "optim": optimizer.state_dict()}
        for stem, state in (states | {"extra_state": extra}).items():
            torch.save(state, actor / f"{stem}_world_size_2_rank_{dist.get_rank()}.pt")
        if dist.get_rank() == 0:
            (actor / "huggingface" / "config.json").write_text("{}")
            (actor / "fsdp_config.json").write_text('{"FSDP_version": 2, "world_size": 2}')
            torch.save(Position().state_dict(), actor.parent / "data.pt")
            (run / "latest_checkpointed_iteration.txt").write_text(str(step))
    save_reference(run, model.state_dict())


def _dcp(run):
    model = fully_shard(Network(), mesh=init_device_mesh("cpu", (2,)))
    for step in (9, 10):
        dcp.save(model.state_dict(), checkpoint_id=run / f"step-{step}")


def join_group(rank, root):
    """As one of two ranks under torchrun."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "TORCHELASTIC_RUN_ID": "test"}
    os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    dist.init_process_group("gloo", f"file://{root}/.group", rank=rank, world_size=2)
    # Accelerate turns FSDP and DeepSpeed on only for GPUs, although their code runs without them.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    found = "gloo", accelerate.DistributedType.MULTI_GPU
    accelerate.PartialState._prepare_backend = lambda *_: found


def _rank(rank, root):
    warnings.simplefilter("ignore")
    kills.watch(root)
    if rank == 0:
        model = train_with_trainer(root / "trainer", use_cpu=True)
        save_reference(root / "trainer", model.state_dict())
        _lightning(root / "lightning")
    else:
        for name, is_safe in (("accelerate", True), ("accelerate-bin", False)):
            accelerator = new_accelerator(root / name, cpu=True)
            model = train_with_accelerate(accelerator, safe_serialization=is_safe)
            save_reference(root / name, model.state_dict())
    join_group(rank, root)
    sharded = lightning.pytorch.strategies.ModelParallelStrategy(2, 1)
    _lightning(root / "lightning-sharded", sharded)
    _verl(root / "verl")
    _dcp(root / "dcp")
    _accelerate_fsdp(root / "accelerate-fsdp", "SHARDED_STATE_DICT")
    _accelerate_fsdp(root / "accelerate-fsdp-full", "FULL_STATE_DICT")
    fsdp = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    model = train_with_trainer(root / "trainer-fsdp", fsdp=True, fsdp_config=fsdp)
    save_reference(root / "trainer-fsdp", model.state_dict())


if __name__ == "__main__":
    transformers.Trainer  # noqa: B018  a slow import: once, before the fork
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), 2, start_method="fork")
