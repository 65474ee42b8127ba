"""The errors that callers catch. All survive pickling, so they cross processes as themselves."""

import contextlib
import traceback

COPY_IT_AGAIN = "Copy it again from its origin, or use another checkpoint."


class ShardloadError(Exception):
    """Base of every error that shardload raises about a checkpoint, a store or a world."""


class CorruptCheckpointError(ShardloadError):
    """The stored bytes are damaged. `tensors` names the damaged tensors, where known."""

    tensors: tuple[str, ...] = ()


class IncompleteLoadError(ShardloadError):
    """Some bytes did not arrive exactly once, or the store kept failing."""


class SourceChangedError(ShardloadError):
    """The object was replaced or deleted while it was being read."""


class UnsupportedFormatError(ShardloadError):
    """The object is not a checkpoint that shardload reads."""


class UnsafeCheckpointError(ShardloadError):
    """Loading would run code that `weights_only=True` does not allow."""


class MismatchError(ShardloadError):
    """The checkpoint does not fit the model, optimizer, filter or device that was asked for."""


class LimitError(ShardloadError):
    """The checkpoint is past a limit in `Config`, or does not fit in memory."""


class WorldError(ShardloadError):
    """The workers could not be started, or one was lost."""


def past_limit(name: str, what: str, setting: str, limit: int) -> LimitError:
    return LimitError(
        f"{name}: {what}, past the limit {setting}={limit}. "
        f"If you trust the file, raise it with Config({setting}=...)."
    )


def damaged(name: str, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{name} is damaged: {cause}. {COPY_IT_AGAIN}")


def damaged_or_changed(name: str, cause: str) -> CorruptCheckpointError:
    """For CRCs in a safetensors header, which other tools keep without knowing what they are."""
    return CorruptCheckpointError(
        f"{name} is not as it was saved: {cause}. Either it is damaged: copy it again from its "
        "origin. Or another tool changed it and kept the old CRCs in its metadata: load it with "
        "checksum=False, or save it again with the safetensors library."
    )


def release_frames(error: BaseException | None) -> None:
    """Drop our frames' variables, or a failed load's tensors would live as long as its error."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals.get("__name__", "").startswith("shardload."):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        error = error.__context__
