"""Loads mutated checkpoints under a cap on memory and time: python -m fuzz.mutate [COUNT]"""

import collections
import faulthandler
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import psutil

from tests.support.mutations import Mutator

_SECONDS_EACH, _SPARE_BYTES = 10, 1 << 30


def main(count):
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        mutator = Mutator(Path(folder))
        cap = psutil.Process().memory_info().vms + _SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for seed in range(count):
            faulthandler.dump_traceback_later(_SECONDS_EACH, exit=True)
            try:
                outcomes[mutator.run(seed)] += 1
            except Exception:
                outcomes["wrong"] += 1
                print(f"seed {seed}: {traceback.format_exc(-3)}")
    faulthandler.cancel_dump_traceback_later()
    print(dict(outcomes))
    return bool(outcomes["wrong"])


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000))
