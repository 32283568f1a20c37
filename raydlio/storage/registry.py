"""From a location to its storage. Other packages add schemes under `raydlio.storages`."""

from collections.abc import Iterable, Iterator
from importlib.metadata import entry_points

from raydlio.errors import ConfigError, NotFoundError
from raydlio.storage.base import Chunk, Lane, Source, Storage, StorageOptions

OBJECT_SCHEMES = ("s3", "az", "gs")


def storage_class(location: str) -> type[Storage]:
    """`location` is an absolute path, or a URI with its scheme in lower case."""
    scheme, is_uri, _ = location.partition("://")
    if not is_uri:
        from raydlio.storage.posix import PosixStorage

        return PosixStorage
    if scheme == "null":
        return NullStorage
    if scheme in OBJECT_SCHEMES:
        from raydlio.storage.objects.store import ObjectStorage

        return ObjectStorage
    plugins = entry_points(group="raydlio.storages")
    if scheme in plugins.names:
        plugin: type[Storage] = plugins[scheme].load()
        return plugin
    known = ", ".join(f"{name}://" for name in ("file", *OBJECT_SCHEMES, "null", *plugins.names))
    raise ConfigError(f"{location}: no storage has the scheme {scheme}://", f"Use a path, {known}.")


def open_storage(location: str, options: StorageOptions | None = None) -> Storage:
    return storage_class(location)(location, options or StorageOptions())


class NullStorage(Storage):
    """Perfect storage, to measure the clients alone. It keeps nothing and is never read."""

    def uri(self, key: str = "") -> str:
        return f"null://{key}"

    def open(self, key: str, lane: Lane) -> Source:
        raise NotFoundError(f"{self.uri(key)}: null:// keeps no files", "Use a real storage.")

    def write(self, key: str, chunks: Iterable[Chunk], *, sync: bool = False) -> int:
        return sum(memoryview(chunk).nbytes for chunk in chunks)

    def size(self, key: str) -> int | None:
        return None

    def list(self, folder: str = "") -> Iterator[str]:
        return iter(())

    def delete(self, key: str) -> None:
        pass
