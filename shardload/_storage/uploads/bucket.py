"""What S3 and GCS have in common: a commit is one request, whose answer may be lost."""

import base64
from collections.abc import Callable

from shardload._base.errors import ShardloadError
from shardload._storage.http.refusal import Refusal
from shardload._storage.store import Transient
from shardload._storage.uploads.uploader import Uploader, is_a_folder, may_not_write
from shardload._types.upload import Upload

# In an object's metadata. It names the upload that made the object.
MARK = "shardload-upload"


class BucketUploader(Uploader):
    def require_key(self, path: str) -> None:
        if not path.partition("/")[2]:
            raise is_a_folder(self.name(path))

    def encoded(self, crc: int) -> str:
        assert self.crc
        return base64.b64encode(crc.to_bytes(self.crc.nbytes, "big")).decode()

    def settle(self, path: str, upload: Upload, commit: Callable[[], None]) -> None:
        """Try `commit` until it is known whether the object is there."""
        try:
            self.attempt(path, commit)
        except Exception as error:
            # A try that seemed to fail may have worked, or may still. After an abort none can.
            is_known = True
            try:
                self.abort(path, upload)
            except Exception:
                is_known = False
            try:
                if self.wrote(path, upload):
                    return
            except Exception:
                is_known = False
            if not is_known and not isinstance(error, FileExistsError | PermissionError):
                error.add_note(
                    "The store cannot be asked whether the commit was made. The name holds either "
                    "what it held before, or the whole new file."
                )
            raise

    def failure(self, path: str, refusal: Refusal, explanation: str) -> Exception:
        """`explanation` is the store's own, already scrubbed."""
        name = self.name(path)
        cause = f"{refusal.cause}: {explanation.rstrip('.')}" if explanation else refusal.cause
        if refusal.status == 507:  # unlike a read, a write will not fare better later
            return ShardloadError(f"{name} cannot be written: the store is full ({cause}).")
        if refusal.is_passing:
            return refusal.error(name, explanation)
        if refusal.status in (401, 403):
            return may_not_write(name, cause)
        return ShardloadError(
            f"{name} cannot be written: the store answered {cause}. Check the bucket's name, its "
            "rules and the options."
        )


def damaged_on_the_way() -> Transient:
    return Transient("the store got other bytes than those that were sent")


def wrong_as_a_whole(name: str) -> ShardloadError:
    return ShardloadError(
        f"{name} was not written: the store's checksum of its parts differs from ours. "
        "Save it again."
    )


def upload_is_gone(name: str) -> ShardloadError:
    return ShardloadError(
        f"{name} does not hold this save, and its upload is gone from the store. Either another "
        "saver replaced the file as soon as it was committed, or a lifecycle rule or a cleanup job "
        "removed the upload. Save it again."
    )
