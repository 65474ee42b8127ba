"""The built-in store with Amazon's rules: hosts, regions, signatures, policies and sessions.

Clients reach it as an HTTP proxy, so they sign for Amazon's host names without ever resolving one.
"""

import datetime
import hashlib
import hmac
import re
from urllib.parse import quote, unquote, urlsplit

from tests.support.bucket import Bucket, BucketHandler

_HOST = re.compile(
    r"(?:(?P<bucket>[^.]+)\.)?(?P<service>s3|s3-accesspoint|s3express-[\w-]+)"
    r"(?:\.(?P<region>[\w-]+))?\.amazonaws\.com"
)
_AUTHORIZATION = re.compile(r"Credential=(\S+), *SignedHeaders=(\S+), *Signature=(\w+)")
_OPT_IN_REGIONS = {"af-south-1"}


class AwsHandler(BucketHandler):
    def answer(self, path, query):
        aws, host = self.server, _HOST.fullmatch(self.headers["Host"])
        aws.hosts.add(self.headers["Host"])
        key = unquote(path[1:] if host["bucket"] else path[1:].partition("/")[2])
        if (host["region"] or "us-east-1") != aws.region:
            return self.send_elsewhere(host)
        if refusal := self.check_signature(path, query, host) or self.check_policy(key, query):
            return self.refuse(*refusal)
        if "session" in query:
            return self.open_session()
        return self.serve_s3("bucket", key, query)

    def send_elsewhere(self, host):
        region = self.server.region
        if region in _OPT_IN_REGIONS:
            message = (
                f"The {region} location constraint is incompatible for the region specific "
                "endpoint this request was sent to."
            )
            body = f"<Code>IllegalLocationConstraintException</Code><Message>{message}</Message>"
            return self.reply(400, f"<Error>{body}</Error>")
        headers = {"x-amz-bucket-region": region}
        if host["region"] is None and host["bucket"]:  # the global host, of a new bucket
            url = urlsplit(self.path)._replace(netloc=f"{host['bucket']}.s3.{region}.amazonaws.com")
            headers["Location"] = url.geturl()
            return self.reply(307, "<Error><Code>TemporaryRedirect</Code></Error>", headers)
        return self.reply(301, "<Error><Code>PermanentRedirect</Code></Error>", headers)

    def check_signature(self, path, query, host):
        aws, query = self.server, dict(query)
        if signed := _AUTHORIZATION.search(self.headers["Authorization"] or ""):
            credential, names, signature = signed.groups()
            date, payload = self.headers["X-Amz-Date"], self.headers["X-Amz-Content-SHA256"]
        elif "X-Amz-Signature" in query and aws.allows_presigned:
            credential, names = query["X-Amz-Credential"], query["X-Amz-SignedHeaders"]
            signature, date = query.pop("X-Amz-Signature"), query["X-Amz-Date"]
            payload = "UNSIGNED-PAYLOAD"
        else:
            return None if aws.is_public else (403, "AccessDenied")
        key, *scope = credential.split("/")
        if key in aws.expired:
            return 400, "ExpiredToken"
        needs_session = host["service"].startswith("s3express") and "session" not in query
        token = self.headers["x-amz-s3session-token"] or query.get("X-Amz-S3session-Token")
        if needs_session and token != f"token-of-{key}":
            return 403, "AccessDenied"
        canonical = [
            self.command,
            path,
            "&".join(f"{quote(k, safe='')}={quote(v, safe='')}" for k, v in sorted(query.items())),
            "".join(f"{name}:{self.headers[name]}\n" for name in names.split(";")),
            names,
            payload,
        ]
        digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
        secret = f"AWS4secret-of-{key}".encode()
        for text in (*scope, "\n".join(["AWS4-HMAC-SHA256", date, "/".join(scope), digest])):
            secret = hmac.digest(secret, text.encode(), "sha256")
        is_right = secret.hex() == signature and scope[1] == aws.region
        return None if is_right else (403, "SignatureDoesNotMatch")

    def check_policy(self, key, query):
        aws = self.server
        if any(self.headers[name] != value for name, value in aws.required_headers.items()):
            return 403, "AccessDenied"
        is_read = self.command in ("GET", "HEAD")
        if not aws.allows_listing and is_read and not self.file("bucket", key):
            return 403, "AccessDenied"
        if key in aws.archived and self.command == "GET":
            return 403, "InvalidObjectState"
        return None

    def open_session(self):
        key = f"session{self.server.sessions}"
        self.server.sessions += 1
        ends = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
        fields = {
            "AccessKeyId": key,
            "SecretAccessKey": f"secret-of-{key}",
            "SessionToken": f"token-of-{key}",
            "Expiration": ends.strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        self.reply(
            200, f"<CreateSessionResult><Credentials>{body}</Credentials></CreateSessionResult>"
        )


class Aws(Bucket):
    """Any bucket name leads to the one bucket. The secret of key K is "secret-of-K"."""

    handler = AwsHandler

    def __init__(self, root):
        super().__init__(root)
        self.region = "us-east-1"
        self.allows_presigned = self.allows_listing = True
        self.is_public = False
        self.required_headers = {}
        self.expired, self.archived, self.hosts = set(), set(), set()
        self.sessions = 0

    def options(self, region=None, key="first", **more):
        login = {"key": key, "secret": f"secret-of-{key}"} if key else {}
        return {
            **login,
            "use_ssl": False,
            "client_kwargs": {"region_name": region or self.region},
            "config_kwargs": {"proxies": {"http": self.url, "https": self.url}},
            **more,
        }
