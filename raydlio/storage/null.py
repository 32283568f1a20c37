"""`null://`: perfect storage, to measure the clients alone. It keeps nothing and is never read."""

from collections.abc import Iterable, Iterator

from raydlio.errors import NotFoundError
from raydlio.storage.base import Chunk, Lane, Source, Storage


class NullStorage(Storage):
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
