"""A folder served over HTTPS with a bucket's delay and rate, by a server that costs little.

It answers the GET and HEAD of S3, in path style, and ignores signatures. Any listing of a bucket
gets the file BUCKET.listing.
"""

import contextlib
import getpass
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import trustme

_ECHO_MODULE = Path("/usr/lib/nginx/modules/ngx_http_echo_module.so")
_CONFIG = """
load_module {module};
daemon off;
user {user};
worker_processes 2;
pid {home}/pid;
events {{ worker_connections 1024; }}
http {{
    client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
    uwsgi_temp_path {home}; scgi_temp_path {home};
    log_format sent $body_bytes_sent;
    access_log {home}/access.log sent;
    log_not_found off;
    default_type application/octet-stream;
    {maps}
    server {{
        listen 127.0.0.1:{port} ssl reuseport backlog=1024;
        ssl_certificate {home}/server.pem;
        ssl_certificate_key {home}/server.pem;
        ssl_protocols TLSv1.3;
        ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256;
        location / {{ echo_sleep {latency_s}; echo_exec /.files$uri; }}
        location ~ ^/[^/]+$ {{ echo_sleep {latency_s}; echo_exec /.files$uri.listing; }}
        location /.files/ {{ internal; alias {root}/; limit_rate {bytes_per_s:.0f}; {headers} }}
    }}
}}
"""


def _program():
    return shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


def is_installed():
    return _program() is not None and _ECHO_MODULE.exists()


class Nginx(contextlib.ExitStack):
    """Each subfolder of `root` is a bucket. `whole_object_headers` go with no ranged reply."""

    def __init__(self, root, latency_s, bytes_per_s, whole_object_headers=None):
        super().__init__()
        home = Path(self.enter_context(tempfile.TemporaryDirectory()))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        authority = trustme.CA()
        authority.cert_pem.write_to_path(home / "ca.pem")
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(home / "server.pem")
        places = {"module": _ECHO_MODULE, "user": getpass.getuser(), "home": home, "root": root}
        extra = list(enumerate((whole_object_headers or {}).items()))
        places["maps"] = "".join(f'map $http_range $h{n} {{ "" "{v}"; }}' for n, (_, v) in extra)
        places["headers"] = "".join(f"add_header {name} $h{n};" for n, (name, _) in extra)
        (home / "nginx.conf").write_text(
            _CONFIG.format(**places, port=port, latency_s=latency_s, bytes_per_s=bytes_per_s)
        )
        (home / "access.log").touch()
        self._log = self.enter_context((home / "access.log").open())
        server = subprocess.Popen([_program(), "-e", "stderr", "-c", home / "nginx.conf"])
        self.callback(server.wait)
        self.callback(server.terminate)
        while not (home / "pid").exists():  # written once it listens
            if server.poll() is not None:
                raise RuntimeError("nginx did not start")
            time.sleep(0.02)
        self.storage_options = {
            "key": "bench-key",
            "secret": "bench-secret",
            "endpoint_url": f"https://127.0.0.1:{port}",
            "client_kwargs": {"region_name": "us-east-1", "verify": str(home / "ca.pem")},
        }

    def take_counts(self):
        """The requests and bytes served since the last call."""
        sent = [int(line) for line in self._log.readlines()]
        return {"requests": len(sent), "bytes": sum(sent)}
