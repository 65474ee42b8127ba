"""The built-in store as the Hugging Face Hub, with one repository, and as its CDN."""

import hashlib
import json
import re
from urllib.parse import quote, unquote

from tests.support.bucket import Bucket, BucketHandler

_COMMIT = "c" * 40


class HubHandler(BucketHandler):
    def answer(self, path, query):
        hub = self.server
        if path.startswith("/cdn/"):
            return self.serve_cdn(unquote(path[5:]), query)
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, "{}")
        if resolve := re.fullmatch(r"/org/model/resolve/main/(.*)", path):
            return self.resolve(unquote(resolve[1]))
        if "/org/model" not in path:
            return self.reply(404, "{}", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            return self.list_tree(hub.folder / unquote(path.partition("/tree/main/")[2]))
        return self.reply(200, json.dumps({"id": "org/model", "sha": _COMMIT}))

    def list_tree(self, folder):
        if not folder.is_dir():
            return self.reply(404, "{}", {"X-Error-Code": "EntryNotFound"})
        entries = [
            {
                "type": "directory" if each.is_dir() else "file",
                "path": str(each.relative_to(self.server.folder)),
                "size": each.stat().st_size,
                "oid": _COMMIT,
            }
            for each in folder.iterdir()
        ]
        return self.reply(200, json.dumps(entries))

    def resolve(self, name):
        hub = self.server
        hub.count(resolves=1)
        if hub.rate_limits:
            return self.reply(429, "{}", hub.rate_limits.pop())
        if (path := self.file("bucket", name)) is None:
            return self.reply(404, "{}", {"X-Error-Code": "EntryNotFound"})
        if name.endswith(".json"):  # small files are in git, and the Hub serves them itself
            return self.send_object(path)
        if path not in hub.sha_256:
            hub.sha_256[path] = hashlib.sha256(path.read_bytes()).hexdigest()
        headers = {
            "X-Repo-Commit": _COMMIT,
            "X-Linked-Etag": f'"{hub.sha_256[path]}"',
            "X-Linked-Size": str(path.stat().st_size),
        }
        if "xet-fileinfo" in self.headers.get("Accept", ""):
            return self.reply(200, "{}", headers)
        signed = f"Signature={hub.signing_key}&Policy={quote(self.headers.get('Range', ''))}"
        cdn = f"http://localhost:{hub.server_port}/cdn/{quote(name)}?{signed}"
        return self.reply(302, "", {**headers, "Location": cdn})

    def serve_cdn(self, name, query):
        is_for_this_range = query["Policy"] in ("", self.headers["Range"])
        is_current = query["Signature"] == str(self.server.signing_key)
        if self.headers["Authorization"] or not (is_for_this_range and is_current):
            return self.refuse(403, "AccessDenied")
        return self.send_object(self.file("bucket", name))


class Hub(Bucket):
    """A change of `signing_key` expires the CDN's URLs. `rate_limits` are the headers of 429s."""

    handler = HubHandler
    token = "hf_test_token"

    def __init__(self, root):
        super().__init__(root)
        self.signing_key, self.rate_limits, self.sha_256 = 0, [], {}

    def at(self, name, scheme="hf"):
        if scheme == "hf":
            options = {"endpoint": self.url, "token": self.token, "skip_instance_cache": True}
            return {"uri": f"hf://org/model/{name}", "storage_options": options}
        headers = {"Authorization": f"Bearer {self.token}"}
        uri = f"{self.url}/org/model/resolve/main/{name}"
        return {"uri": uri, "storage_options": {"headers": headers}}
