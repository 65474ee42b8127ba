"""Settings and fixtures for tests/ and integration/."""

import logging
import os
import warnings
import zlib
from pathlib import Path

import pytest

from tests.support import loopback

loopback.apply()
# Test files run side by side: Ray's workers would starve at their usual low priority, and torch's
# threads would spin against each other.
os.environ.update(RAY_worker_niceness="0", OMP_NUM_THREADS="1")
# Ray workers and spawned ranks import the tests' own functions.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
pytest.register_assert_rewrite("tests.support.compare")

# What earlier tests left open is collected at any time, and must not count among a later one's
# warnings or logs. A filter of warnings would not do: `pytest.warns` overrides them all.
_show = warnings._showwarnmsg
warnings._showwarnmsg = lambda warning: warning.category is ResourceWarning or _show(warning)
logging.getLogger("asyncio").addFilter(
    lambda record: not record.getMessage().startswith(("Unclosed", "Task was destroyed"))
)


def _seed_torch(node):
    """Each run then has the same tensors, whichever tests came before."""
    import torch

    torch.default_generator.manual_seed(zlib.crc32(node.nodeid.encode()))


def pytest_collectstart(collector):
    _seed_torch(collector)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _seed_torch(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A skipped test proves nothing, so in CI only the GPU tests may skip."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("cuda"):
        report.outcome = "failed"
    return report


@pytest.fixture
def bucket(tmp_path):
    from tests.support.bucket import Bucket

    with Bucket(tmp_path / "store") as served:
        yield served
