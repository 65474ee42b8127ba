"""The built-in store with Google's rules: bearer tokens, and the server that grants them."""

import json

from google.oauth2.credentials import Credentials

from tests.support.bucket import Bucket, BucketHandler


class GcsHandler(BucketHandler):
    def do_POST(self):
        if self.path != "/token":
            return super().do_POST()
        self.is_read = self.rfile.read(int(self.headers["Content-Length"]))
        gcs = self.server
        failure = gcs.token_failures.pop(0) if gcs.token_failures else None
        if failure == "reset":
            return self._hang_up()
        if failure:
            status = 400 if failure == "invalid_grant" else 503
            return self.reply(status, json.dumps({"error": failure}))
        gcs.granted += 1
        gcs.token = f"ya29.token{gcs.granted}"
        return self.reply(200, json.dumps({"access_token": gcs.token, "expires_in": 3600}))

    def answer(self, path, query):
        gcs = self.server
        if self.headers["Authorization"] != f"Bearer {gcs.token}":
            return self.fail(401, "Invalid Credentials")
        key = path.partition("/o/")[2].replace("%2F", "/")
        if not gcs.allows_listing and self.command == "GET" and not self.file("bucket", key):
            return self.fail(403, "reader@example.com does not have storage.objects.list access.")
        return super().answer(path, query)

    def fail(self, status, message):
        self.reply(status, json.dumps({"error": {"code": status, "message": message}}))


class Gcs(Bucket):
    """Only the latest token is good; set `token` to None to revoke it."""

    handler = GcsHandler

    def __init__(self, root):
        super().__init__(root)
        self.token, self.granted, self.token_failures = None, 0, []
        self.allows_listing = True

    def storage_options(self, scheme):
        login = Credentials(
            None,
            refresh_token="refresh",
            token_uri=f"{self.url}/token",
            client_id="client",
            client_secret="secret",
        )
        # fsspec would tell two logins apart by their addresses, which get reused.
        return {"token": login, "endpoint_url": self.url, "skip_instance_cache": True}
