"""The small JSON files that describe data to its readers, such as a manifest or a marker."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

from raydlio.errors import DatasetError, NotFoundError
from raydlio.storage.base import Storage

Loaded = TypeVar("Loaded")


def load_document(
    storage: Storage, key: str, version: int, build: Callable[[dict[str, Any]], Loaded], hint: str
) -> Loaded | None:
    """None if the file is missing. `hint` says what to do about a damaged one."""
    try:
        content = json.loads(storage.read_bytes(key))
        require_known_version(content, version, storage.uri(key))
        return build(content)
    except NotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise DatasetError(
            f"{storage.uri(key)} is damaged: {type(error).__name__}: {error}", hint
        ) from None


def require_known_version(content: dict[str, Any], version: int, uri: str) -> None:
    if content["format_version"] > version:
        raise DatasetError(f"{uri} was written by a later raydlio", "Upgrade raydlio.")
