"""The GPU benchmark runs."""

import re
import subprocess
import sys


def test_each_contender_gets_a_rate(device):
    command = [sys.executable, "-m", "benchmarks.gpu", device, "--small"]
    table = subprocess.check_output(command, text=True).partition("GB/s on")[2]
    assert ("not a GPU" in table) == (device == "cpu")
    labels = re.findall(r"(?m)^(\S.*?) +[\d.]+ \(", table)
    assert labels[:3] == ["shardload", "torch.load", "pinned copy"]
