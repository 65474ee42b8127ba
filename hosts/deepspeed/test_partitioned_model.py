"""`load_into` a model that real DeepSpeed has partitioned: make test-deepspeed"""

import importlib
import os

import torch
from torch import nn

import shardload
from hosts.deepspeed import runs
from integration.support.ranks import Ranks


def _refusals(path):
    import torch.distributed as dist

    rank = str(dist.get_rank())
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    refusals = []
    for threshold in 0, 1000:  # under it, a parameter stays gathered and looks ordinary
        zero = {"stage": 3, "stage3_param_persistence_threshold": threshold}
        engine = runs._start(nn.Linear(4, 4), zero, {})
        engine.backward(engine(torch.ones(4, 4)).sum())
        engine.step()
        for model in engine, engine.module, dict(engine.module.named_parameters()):
            try:
                shardload.load_into(model, path)
            except shardload.MismatchError as error:
                refusals.append(str(error))
        engine.destroy()
    return refusals


def test_partitioned_parameters_are_refused_by_name(tmp_path):
    torch.save(nn.Linear(4, 4).state_dict(), tmp_path / "x.pt")
    with Ranks(2) as ranks:
        for refusals in ranks.run(_refusals, tmp_path / "x.pt"):
            assert len(refusals) == 6
            assert all("ZeRO stage 3" in text and "is unchanged" in text for text in refusals)
