"""A real S3 server on loopback, over HTTP or HTTPS."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import s3fs
import trustme

KEY, SECRET = "minio-test-key", "minio-test-secret"


def is_installed():
    return shutil.which("minio") is not None


@contextlib.contextmanager
def serve(folder, *, tls=False):
    """Yields the storage options of a server that has one bucket, called "bucket"."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    certs, client = folder / "certs", {"region_name": "us-east-1"}
    certs.mkdir(parents=True)
    if tls:
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_pem.write_to_path(certs / "private.key")
        issued.cert_chain_pems[0].write_to_path(certs / "public.crt")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        client["verify"] = str(folder / "ca.pem")
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
    options = {"key": KEY, "secret": SECRET, "endpoint_url": url, "client_kwargs": client}
    server = subprocess.Popen(
        ["minio", "server", "--address", f"127.0.0.1:{port}", "-S", certs, folder / "data"],
        env={
            **os.environ,
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        },
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        _make_bucket(options)
        yield options
    finally:
        server.kill()
        server.wait()


def _make_bucket(options):
    deadline = time.monotonic() + 60
    while True:
        try:
            return s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="bucket")
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
