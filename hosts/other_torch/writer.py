"""Writes each kind of checkpoint with this torch: python -m hosts.other_torch.writer FOLDER"""

import sys
from pathlib import Path

import torch

from tests.support import samples, sharded_folders


def trained(steps):
    model = sharded_folders.network()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().sin()
        optimizer.step()
    return model, optimizer


def write(root):
    (root / "version").write_text(torch.__version__)
    for kind in samples.FORMATS:  # the meshes of its rank files come from `DeviceMesh(...)`
        samples.write(kind, root / "samples" / kind)
    torch.save(samples.weights(), root / "samples.pt")
    sharded_folders.write_all(root)  # and these from `init_device_mesh`
    model, optimizer = trained(2)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}
    torch.save(state, root / "zip.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)
    samples.dcp_writer()(root / "training-dcp", state)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
