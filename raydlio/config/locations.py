"""Where the dataset and the checkpoints are: an absolute path, or a URI in one spelling."""

import os
import re
from dataclasses import dataclass, field

from raydlio.config.masking import has_userinfo
from raydlio.config.origin import at_origin
from raydlio.config.schema import StorageSection
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError

NULL = "null://"

_LOCAL_SCHEMES = ("file", "direct")
_OBJECT_TYPES = ("s3", "s3dlio", "aistore")
_URI = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)", re.IGNORECASE)
# Taken as paths, these would quietly measure a local folder named `s3:`.
_BROKEN_URI = re.compile(r"[a-z][a-z0-9+.-]+:/|(s3|gs|az|file|direct)(:|//)", re.IGNORECASE)
_FORMS = "Give a path, file:///path, s3://bucket/prefix or null://."

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """Where a dataset or checkpoints are, resolved once from the flags and the workload."""

    uri: str
    """An absolute path, or a URI in the spelling of `normalize_location`."""
    direct: bool = False
    """Whether to use O_DIRECT, however that was asked for."""
    direct_writes: bool = field(default=False, compare=False)
    """Whether saves use it too. `reader.odirect` alone asks only for reads."""

    @property
    def is_object(self) -> bool:
        return is_object_location(self.uri)


def data_location(workload: Workload, data_dir: PathLike | None = None) -> Location:
    folder = workload.dataset.data_folder
    spelt = data_dir or (folder if "://" in folder else workload.storage.storage_root)
    uri = _data_uri(workload, data_dir)
    if pattern := workload.dataset.file_pattern:  # `data_dir` may be the glob that it came from.
        uri = uri.removesuffix(f"/{pattern}") or "/"
    return Location(uri, workload.reader.odirect or _is_direct(workload, spelt))


def checkpoint_location(workload: Workload, folder: PathLike | None = None) -> Location:
    spelt = folder or workload.checkpoint.checkpoint_folder
    direct = _is_direct(workload, spelt)
    return Location(_checkpoint_uri(workload, folder), direct or workload.reader.odirect, direct)


def normalize_location(text: PathLike) -> str:
    if not isinstance(text, str | os.PathLike):
        raise ConfigError(f"The location is of type {type(text).__name__}", _FORMS)
    text = os.fspath(text).strip()
    if not text:
        raise ConfigError("The location is empty", _FORMS)
    if re.search(r"[\x00-\x1f]", text):
        raise ConfigError("The location has a line break or control character in it", _FORMS)
    if re.match(r"null:(/|$)", text, re.IGNORECASE):
        return NULL
    uri = _URI.fullmatch(text)
    if not uri:
        if "://" in text or _BROKEN_URI.match(text):
            shown = "The location" if "@" in text or "?" in text else text
            hint = f"A URI begins with scheme:// and must be text, not a Path. {_FORMS}"
            raise ConfigError(f"{shown} is neither a path nor a URI", hint)
        return _absolute(text)
    scheme, rest = uri[1].lower(), uri[2]
    if has_userinfo(text) or (scheme not in _LOCAL_SCHEMES and re.search(r"\?.*=", rest)):
        raise ConfigError(
            f"The {scheme}:// location has credentials or a query in it",
            "Put them in the .env file, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    if "://" in rest or _BROKEN_URI.match(rest):
        raise ConfigError(f"{text} has two schemes", f"Write {scheme}:// once.")
    if scheme in _LOCAL_SCHEMES:
        path = re.sub(r"^localhost(?=/)", "", rest)
        if not path.startswith(("/", "./", "../", "~")):
            hint = f"An absolute path takes three slashes: {scheme}:///{rest or 'path'}."
            raise ConfigError(f"{text} names no folder on this filesystem", hint)
        return _absolute(path)
    if not rest.partition("/")[0]:
        raise ConfigError(f"{text} names no bucket", f"Write {scheme}://bucket/prefix.")
    return f"{scheme}://{rest.rstrip('/')}"


def is_object_location(location: str) -> bool:
    """`location` is a result of `normalize_location`."""
    return "://" in location and location != NULL


def _is_direct(workload: Workload, spelt: PathLike) -> bool:
    storage = workload.storage
    if storage.storage_type == "direct_fs":
        return True
    if "direct" in (storage.storage_library, storage.storage_options.uri_scheme):
        return True
    return os.fspath(spelt).strip().lower().startswith("direct://")


def _data_uri(workload: Workload, data_dir: PathLike | None) -> str:
    if data_dir is not None:
        return normalize_location(data_dir)
    storage, folder = workload.storage, workload.dataset.data_folder
    if _is_uri(folder):
        return normalize_location(folder)
    root = _root(storage)
    if _is_remote(storage) or _is_uri(root):
        if not root:
            raise _needs_bucket(storage)
        return _under_root(storage, root, folder)
    # Only on a plain filesystem does an absolute data_folder replace the root.
    is_joined = root and storage.storage_type in ("direct_fs", *_OBJECT_TYPES)
    path = os.path.join(root, folder.lstrip("/") if is_joined else os.path.expanduser(folder))
    return _local(workload, path, {"dataset.data_folder", "storage.storage_root"})


def _checkpoint_uri(workload: Workload, folder: PathLike | None) -> str:
    """On a filesystem `storage_root` plays no part, as in DLIO. On a store it is the bucket."""
    if folder is not None:
        return normalize_location(folder)
    storage, name = workload.storage, workload.checkpoint.checkpoint_folder
    if _is_uri(name):
        return normalize_location(name)
    if not _is_remote(storage):
        return _local(workload, name, {"checkpoint.checkpoint_folder"})
    if root := _root(storage):
        # mlpstorage v3 hands DLIO the folder with the bucket in front.
        bucket = root.rpartition("://")[2].rstrip("/")
        return _under_root(storage, root, f"{name}/".removeprefix(f"{bucket}/"))
    return _under_root(storage, name, "")


def _is_uri(text: str) -> bool:
    return "://" in text or bool(_BROKEN_URI.match(text))


def _absolute(path: str) -> str:
    expanded = os.path.expanduser(path)
    if expanded.startswith("~"):
        raise ConfigError(f"{path}: no such home folder", "Give the absolute path.")
    return "/" + at_origin(path).lstrip("/")


def _root(storage: StorageSection) -> str:
    return "" if storage.storage_root in (".", "./") else storage.storage_root


def _is_remote(storage: StorageSection) -> bool:
    is_local = storage.storage_options.uri_scheme in _LOCAL_SCHEMES
    return storage.storage_type in _OBJECT_TYPES and not is_local


def _needs_bucket(storage: StorageSection) -> ConfigError:
    return ConfigError(
        f"storage.storage_type is {storage.storage_type}, and the workload names no bucket",
        "Set storage.storage_root to the bucket, or give the location as s3://bucket/prefix.",
    )


def _under_root(storage: StorageSection, root: str, name: str) -> str:
    if not _is_uri(root):
        if root.startswith(("/", ".", "~")):
            raise _needs_bucket(storage)
        usual = "ais" if storage.storage_type == "aistore" else "s3"
        root = f"{storage.storage_options.uri_scheme or usual}://{root}"
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return normalize_location("/".join([normalize_location(root), *parts]))


def _local(workload: Workload, path: str, keys: set[str]) -> str:
    """A relative path from a file starts at the file's folder, unless it exists from here."""
    here = normalize_location(path)
    is_from_file = keys & workload.given_keys and not keys & workload.overrides.keys()
    if workload.base_dir is None or not is_from_file or os.path.exists(here):
        return here
    return normalize_location(os.path.join(workload.base_dir, os.path.expanduser(path)))


def reads_files(workload: Workload, location: str) -> bool:
    synthetic = "synthetic" in (workload.dataset.format, workload.reader.data_loader)
    return not synthetic and location != "null://"
