"""S3 and its look-alikes: a multipart upload, whose parts botocore signs and our transport sends.

The store compares a CRC of each part and of the whole, or if it has no such CRC, each part's MD5.
"""

import base64
import hashlib
import html
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import fsspec
import s3fs

from shardload._base.checksums import CRCS
from shardload._base.config import GIB, MIB, Config
from shardload._storage.backends.s3 import EXPIRED_CODES, EXPLAINED_CODES, S3fsStore, SignedS3Store
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Transport
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._storage.store import Transient
from shardload._storage.uploads.bucket import (
    MARK,
    BucketUploader,
    damaged_on_the_way,
    upload_is_gone,
    wrong_as_a_whole,
)
from shardload._storage.uploads.uploader import already_exists
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Parts, Upload

Answer = Mapping[str, Any] | Refusal

_CRC = {"ChecksumAlgorithm": "CRC64NVME", "ChecksumType": "FULL_OBJECT"}
_COPY_BYTES = 256 * MIB  # the store answers only once it has copied a part
_MESSAGE = re.compile(r"<Message>([^<]*)</Message>")
_DAMAGE_CODES = {"BadDigest", "IncompleteBody", "XAmzContentChecksumMismatch"}
_DAMAGE_CODES |= {"XAmzContentSHA256Mismatch"}


def _options_for_writing(given: Mapping[str, Any]) -> dict[str, Any]:
    options = fsspec.config.apply_config(s3fs.S3FileSystem, dict(given))
    settings, extra = options.get("config_kwargs") or {}, options.get("s3_additional_kwargs") or {}
    options["config_kwargs"] = {
        **settings,
        "request_checksum_calculation": "when_required",  # we bring our own
        # The signature covers a part's checksum, so it needs no hash of the bytes.
        "s3": {"payload_signing_enabled": False, **(settings.get("s3") or {})},
    }
    options["s3_additional_kwargs"] = {
        "ACL" if key == "acl" else key: value
        for key, value in extra.items()
        if not key.startswith("Checksum")
    }
    return options


def connect(location: Location, config: Config) -> "S3Uploader":
    options = _options_for_writing(location.options)
    if options["config_kwargs"]["s3"]["payload_signing_enabled"]:
        config = replace(config, transport="fsspec")
    return S3Uploader(Source(replace(location, options=options), config))


class S3Uploader(BucketUploader):
    """A `store_id` is "crc:" or "md5:", and S3's id of the upload."""

    least_part_bytes, most_part_bytes, most_bytes = 5 * MIB, 5 * GIB, 10_000 * 5 * GIB
    crc = CRCS["CRC-64/NVME"]  # the only one that R2 takes for a whole object

    @property
    def _sdk(self) -> S3fsStore:
        store = self.source.store
        assert isinstance(store, S3fsStore | SignedS3Store)
        return store.sdk if isinstance(store, SignedS3Store) else store

    def begin(self, path: str, upload: Upload) -> str:
        self.require_key(path)
        if "VersionId" in self._sdk.locate(path):
            raise ValueError(f"{self.name(path)} is a version, which cannot be written. Drop it.")
        if not upload.overwrite and self.exists(path):
            raise already_exists(self.name(path))
        metadata = {**self._sdk.fs.s3_additional_kwargs.get("Metadata", {}), MARK: upload.id}
        begun = self._call(path, "create_multipart_upload", (400, 501), Metadata=metadata, **_CRC)
        if not isinstance(begun, Refusal):
            if begun.get("ChecksumAlgorithm") == _CRC["ChecksumAlgorithm"]:
                return f"crc:{begun['UploadId']}"
            with suppress(Exception):
                self._call(path, "abort_multipart_upload", UploadId=begun["UploadId"])
        return f"md5:{self._call(path, 'create_multipart_upload', Metadata=metadata)['UploadId']}"

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        check, _, upload_id = upload.store_id.partition(":")
        part = {"UploadId": upload_id, "PartNumber": index + 1}
        part |= {"ChecksumCRC64NVME": self.encoded(crc)} if check == "crc" else _md5(views)

        def send() -> str:
            self.count_sent(views)
            if isinstance(store := self.source.store, SignedS3Store):
                answer = store.ask(path, lambda over: self._send_part(over, path, part, views))
            else:
                answer = self._try(path, "upload_part", Body=b"".join(views), **part)
            if isinstance(answer, Refusal):
                if answer.code == "NoSuchUpload":
                    self.require_free(path, upload)
                raise self._failure(path, answer)
            if not answer.get("ETag"):
                raise Transient("the store gave no ETag for a part")
            return answer["ETag"]

        return self.attempt(path, send)

    def _send_part(
        self, transport: Transport, path: str, part: dict[str, Any], views: Sequence[memoryview]
    ) -> Answer:
        sdk = self._sdk
        with sdk.translating(path):
            request = sdk.fs.sign(
                "upload_part", **sdk.locate(path), **part, ContentLength=sum(map(len, views))
            )
        headers = {k: v for k, v in request.headers.items() if k.lower() != "expect"}
        self.source.count(requests=1)
        reply = transport.request("PUT", request.url, headers, self.timeout_s, views)
        try:
            text = reply.text()
        finally:
            reply.close()
        if reply.status == 200:
            return {"ETag": reply.headers["ETag"]}
        return Refusal.of(reply.status, reply.headers.items(), text)

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        check, _, upload_id = upload.store_id.partition(":")
        parts = [{"PartNumber": receipt.index + 1, "ETag": receipt.tag} for receipt in receipts]
        whole: dict[str, Any] = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}}
        if check == "crc":
            for part, receipt in zip(parts, receipts, strict=True):
                part["ChecksumCRC64NVME"] = self.encoded(receipt.crc)
            whole |= {"ChecksumType": "FULL_OBJECT", "MpuObjectSize": upload.parts.size}
            if upload.parts.size:  # MinIO refuses the right CRC of no bytes
                whole["ChecksumCRC64NVME"] = self.encoded(crc)
        if not upload.overwrite:
            if self.exists(path):  # for the stores that ignore the condition, or refuse it
                raise already_exists(self.name(path))
            whole["IfNoneMatch"] = "*"
        self.settle(path, upload, lambda: self._complete(path, whole))

    def _complete(self, path: str, whole: dict[str, Any]) -> None:
        answer = self._try(path, "complete_multipart_upload", **whole)
        if not isinstance(answer, Refusal):
            if not answer.get("ETag"):  # S3 says 200 at once, and what happened at the end
                raise Transient("the answer to the commit was cut")
        elif answer.status == 501 and whole.pop("IfNoneMatch", None):
            self._complete(path, whole)
        elif answer.status == 412 or answer.code == "PreconditionFailed":
            raise already_exists(self.name(path))
        elif answer.code == "ConditionalRequestConflict":
            raise FileExistsError(
                f"{self.name(path)} was written or removed by another client at the same moment. "
                "Look at what it holds now, and save again if you need to."
            )
        elif answer.code in _DAMAGE_CODES:
            raise wrong_as_a_whole(self.name(path))
        else:
            raise self._failure(path, answer)

    def abort(self, path: str, upload: Upload) -> None:
        if upload_id := upload.store_id.partition(":")[2]:
            self._call(path, "abort_multipart_upload", (404,), UploadId=upload_id)

    def exists(self, path: str) -> bool:
        # Without the right to list, a missing object is a 403. The commit's condition still holds.
        is_key = bool(self._sdk.fs.split_path(path)[1])
        return is_key and not isinstance(self._call(path, "head_object", (403, 404)), Refusal)

    def wrote(self, path: str, upload: Upload) -> bool:
        head = self._call(path, "head_object", (404,))
        metadata = {} if isinstance(head, Refusal) else head.get("Metadata", {})
        return any((key.lower(), value) == (MARK, upload.id) for key, value in metadata.items())

    def remove(self, path: str) -> None:
        self.require_key(path)
        self._call(path, "delete_object", (404,))

    def move(self, file: File, new_path: str) -> None:
        parts = Parts(file.size, max(_COPY_BYTES, -(-file.size // 10_000)))
        own = {"UploadId": self._call(new_path, "create_multipart_upload")["UploadId"]}

        extra = self._sdk.fs.s3_additional_kwargs
        key = {f"CopySource{k}": v for k, v in extra.items() if k.startswith("SSECustomer")}

        def copy(index: int) -> dict[str, Any]:
            start, stop = parts.span(index)
            source = {"CopySource": self._sdk.locate(file.path), **key}
            source |= {"CopySourceIfMatch": file.version} if file.version else {}
            source |= {"CopySourceRange": f"bytes={start}-{stop - 1}"} if parts.count > 1 else {}
            part = self._call(new_path, "upload_part_copy", PartNumber=index + 1, **own, **source)
            return {"PartNumber": index + 1, "ETag": part["CopyPartResult"]["ETag"]}

        try:
            copied = {"Parts": self.each(copy, range(parts.count))}
            whole = {**own, "MultipartUpload": copied, "IfNoneMatch": "*"}
            self.attempt(new_path, lambda: self._complete(new_path, whole))
        except BaseException:
            with suppress(Exception):
                self._call(new_path, "abort_multipart_upload", (404,), **own)
            raise
        self.require_unchanged(file)
        self.remove(file.path)

    def abort_all(self, path: str) -> None:
        key = self._sdk.locate(path)["Key"]
        # It takes a right of its own, and a lifecycle rule can do the same.
        listed = self._call(path, "list_multipart_uploads", range(400, 502), Prefix=key)
        for upload in () if isinstance(listed, Refusal) else listed.get("Uploads", ()):
            if upload["Key"] == key:
                self._call(path, "abort_multipart_upload", (404,), UploadId=upload["UploadId"])

    def _call(self, path: str, method: str, expected: Sequence[int] = (), **parameters: Any) -> Any:
        """With retries. Returns the answer, or a refusal whose status is `expected`."""

        def call() -> Answer:
            answer = self._try(path, method, **parameters)
            if isinstance(answer, Refusal) and (answer.is_passing or answer.status not in expected):
                raise self._failure(path, answer)
            return answer

        return self.attempt(path, call)

    def _try(self, path: str, method: str, **parameters: Any) -> Answer:
        def call(*_: object) -> Answer:
            return self._through_sdk(path, method, parameters)

        store, sdk = self.source.store, self._sdk
        if not isinstance(store, SignedS3Store):
            return call()
        try:
            return store.ask(path, call)
        except Transient as trouble:
            if trouble.final is PermissionError and method == "head_object":
                with suppress(Exception):  # the answer to a GET would name the bucket's region
                    store.stat(path, 1, self.timeout_s)
            if self._sdk is sdk:
                raise
        return store.ask(path, call)

    def _through_sdk(self, path: str, method: str, parameters: Mapping[str, Any]) -> Answer:
        sdk = self._sdk
        self.source.count(requests=1)
        with sdk.translating(path):
            try:
                return sdk.fs.call_s3(method, **sdk.locate(path), **parameters)
            except Exception as error:
                response = getattr(error.__cause__, "response", None)
                if not isinstance(response, dict):
                    raise
                details, answer = response.get("Error", {}), response.get("ResponseMetadata", {})
                status, code = answer.get("HTTPStatusCode", 500), details.get("Code", "")
                code = "" if code == str(status) else code  # the answer to a HEAD has no body
                if code in EXPIRED_CODES or (status == 400 and not code):
                    raise  # which renews the credentials
                text = f"<Message>{html.escape(details.get('Message') or '')}</Message>"
                return Refusal(status, code, text, answer.get("HTTPHeaders", {}))

    def _failure(self, path: str, refusal: Refusal) -> Exception:
        if refusal.code in _DAMAGE_CODES:
            return damaged_on_the_way()
        if refusal.code == "NoSuchUpload":
            return upload_is_gone(self.name(path))
        message = _MESSAGE.search(refusal.text) if refusal.code in EXPLAINED_CODES else None
        explanation = self._sdk.scrub(html.unescape(message[1])) if message else ""
        return self.failure(path, refusal, explanation)


def _md5(views: Sequence[memoryview]) -> dict[str, Any]:
    md5 = hashlib.md5(usedforsecurity=False)
    for view in views:
        md5.update(view)
    return {"ContentMD5": base64.b64encode(md5.digest()).decode()}
