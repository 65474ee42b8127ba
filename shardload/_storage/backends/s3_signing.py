"""Has botocore build and sign a GetObject or an UploadPart, and takes it before it is sent.

So the endpoint, the addressing style and the signature are those of any AWS client. A presigned
URL is not: it names the legacy global host, cannot carry customer keys or ask for a checksum, and
is refused where a bucket's policy demands a signature in the headers.
"""

from typing import Any

import s3fs

from shardload._storage.backends.web import Request


class _Signed(Exception):
    def __init__(self, request: Request) -> None:
        super().__init__()  # s3fs logs the message, so the request stays out of it
        self.request = request


def _intercept(request: Any, **_: Any) -> None:
    headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items()}
    raise _Signed(Request(request.url, headers))


class SigningFileSystem(s3fs.S3FileSystem):
    """It makes every call but those two. fsspec keeps its instances apart from the user's."""

    async def set_session(self, *arguments: Any, **keywords: Any) -> Any:
        client = await super().set_session(*arguments, **keywords)
        for event in ("before-send.s3.GetObject", "before-send.s3.UploadPart"):
            client.meta.events.register(event, _intercept, unique_id=f"{__name__}.{event}")
        return client

    def sign(self, method: str, **parameters: Any) -> Request:
        """The Range header is not signed, so the request serves any range."""
        try:
            self.call_s3(method, **parameters)
        except _Signed as signed:
            return signed.request
        raise NotImplementedError("this botocore has no before-send event")
