"""Resume DDP training with no Ray: torchrun --nproc-per-node 2 torchrun_ddp.py URI"""

import os
import sys

import torch
import torch.distributed as dist

import shardload

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64)).to(device)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())

# The store serves the file once: each rank reads a part, and passes it to the others.
restored = shardload.load_into(model, sys.argv[1], optimizer=optimizer)

model(torch.randn(8, 64, device=device)).square().mean().backward()
optimizer.step()
if dist.get_rank() == 0:
    print(restored.report)
    print(f"reached step {restored.extra['step'] + 1}")
dist.destroy_process_group()
