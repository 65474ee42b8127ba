"""Keeps Ray, gloo and the cloud SDKs on loopback. Apply it before any of them is imported."""

import os
import sys

SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ADDRESS": "local",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


def apply():
    os.environ.update(SETTINGS)
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name), "127.0.0.1,localhost"]))
    for name in [name for name in os.environ if name.startswith("AWS_CONTAINER_CREDENTIALS")]:
        del os.environ[name]
