"""Checks that the framework which an adapter plugs into is installed, and new enough."""

import importlib.metadata

from packaging.version import Version


def installed(package: str, minimum: str) -> bool:
    return (found := _version(package)) is not None and _is_at_least(found, minimum)


def require(package: str, minimum: str, *, extra: str) -> None:
    """Call before importing `package`. `extra` names the adapter, and the extra that it needs."""
    if not installed(package, minimum):
        found = _version(package)
        raise ImportError(
            f"shardload.{extra} needs {package} {minimum} or later, but "
            f"{f'{found} is' if found else 'it is not'} installed. "
            f"Install it with: pip install 'shardload[{extra}]'"
        )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_at_least(found: str, minimum: str) -> bool:
    # A build from source calls itself a pre-release of the version that it has the features of.
    return Version(Version(found).base_version) >= Version(minimum)
