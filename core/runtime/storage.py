"""Storage that is named by a URL, such as `s3://bucket/key`, through fsspec."""

from pathlib import Path
from typing import Any

from groupwise.config.secrets import redacted
from groupwise.config.section import is_url
from groupwise.errors import InputError


def filesystem(url: str) -> tuple[Any, str]:
    """The URL's file system, and its path there. Keys and endpoints come from the environment, as the SDKs define."""
    import fsspec

    try:
        store, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        remedy = "install groupwise[s3]" if url.startswith("s3") else str(error)
        raise InputError(f"{redacted(url)} needs a package that is not installed: {remedy}") from None
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"{redacted(url)}: {error}") from None
    store.invalidate_cache()
    return store, path


def local_path(url: str) -> Path | None:
    """The folder that a path or a URL names, if it is on this machine."""
    if not is_url(url):
        return Path(url)
    return Path(filesystem(url)[1]) if url.startswith(("file://", "local://")) else None
