"""A terabyte from 1,024 ranks fits a bucket's limits and a rank's memory."""

import numpy as np

from benchmarks import save_plans


def test_a_terabyte_on_1024_ranks():
    plan, _, staged = save_plans.planned("FSDP2 over TP 8")
    assert (plan.files[0].size > 1e12, len(plan.parts) <= 10_000) == (True, True)
    assert (np.bincount(plan.owners).max(), staged <= 512 << 20) == (10, True)
