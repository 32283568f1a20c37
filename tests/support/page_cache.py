"""What the kernel's page cache holds."""

import os

import pytest

from raydlio.storage.mounts import caching_of, filesystem_of
from raydlio.storage.page_cache import cached_share


def _share(path):
    with open(path, "rb") as file:
        return cached_share(file.fileno(), os.path.getsize(path))


def cached(paths):
    return [path for path in paths if _share(path)]


def require_page_cache(folder):
    if caching_of(filesystem_of(str(folder))) != "counted" or _share(__file__) is None:
        pytest.skip("this needs a folder on a device, and cachestat (Linux 6.5)")
