"""Saves seeded objects and layouts on 1 to 8 ranks: python -m fuzz.save_layouts [COUNT [FIRST]]"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch

from tests.support import saved_layouts


def main(count=500, first=0):
    torch.set_num_threads(1)
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(first, first + count):
            try:
                saved_layouts.check(seed, Path(folder))
            except Exception:
                wrong += 1
                print(f"seed {seed}: {traceback.format_exc(-3)[-1500:]}", flush=True)
    print(f"{count - wrong} of {count} are right, on torch {torch.__version__}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
