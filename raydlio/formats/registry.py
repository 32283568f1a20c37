"""From a format's name to its class. Other packages add formats under `raydlio.formats`."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from raydlio.errors import ConfigError
from raydlio.formats.base import Format, Shape
from raydlio.storage.base import Chunk, Source

if TYPE_CHECKING:
    from raydlio.config.workload import Workload
    from raydlio.formats.noise import Noise

GROUP = "raydlio.formats"
BUILT_IN = {
    "arrow": "tables.arrow:Arrow",
    "csv": "tables.csv:Csv",
    "files": "files:WholeFiles",
    "hdf5": "arrays.hdf5:Hdf5",
    "indexed_binary": "records.indexed_binary:IndexedBinary",
    "jpeg": "images:Jpeg",
    "jsonl": "tables.jsonl:JsonLines",
    "litdata": "records.litdata:LitData",
    "mds": "records.mds:Mds",
    "mmap_indexed_binary": "records.indexed_binary:IndexedBinary",
    "npy": "arrays.npy:Npy",
    "npz": "arrays.npz:Npz",
    "parquet": "tables.parquet:Parquet",
    "png": "images:Png",
    "safetensors": "arrays.safetensors:Safetensors",
    "synthetic": "registry:Synthetic",
    "tfrecord": "records.tfrecord:TfRecord",
    "tokens": "records.tokens:Tokens",
    "webdataset": "records.webdataset:WebDataset",
}


def format_class(name: str) -> type[Format]:
    """Imports only this format's module."""
    if name in BUILT_IN:
        built_in: type[Format] = EntryPoint(name, f"{__package__}.{BUILT_IN[name]}", GROUP).load()
        return built_in
    plugins = entry_points(group=GROUP)
    if name not in plugins.names:
        known = sorted({*BUILT_IN, *plugins.names})
        nearest = "".join(f"Did you mean {near}? " for near in get_close_matches(name, known, n=1))
        raise ConfigError(
            f"dataset.format: no format is named {name!r}",
            f"{nearest}The formats on this host are {', '.join(known)}.",
        )
    plugin = plugins[name]
    problem = f"dataset.format: the plug-in {name} ({plugin.value})"
    hint = "Repair or reinstall the package that provides it, on every host."
    try:
        loaded = plugin.load()
    except Exception as error:
        raise ConfigError(f"{problem} failed to load: {error!r}", hint) from error
    if not (isinstance(loaded, type) and issubclass(loaded, Format)):
        raise ConfigError(f"{problem} is not a subclass of raydlio.formats.base.Format", hint)
    return loaded


def open_format(workload: Workload) -> Format:
    return format_class(workload.dataset.format)(workload)


class Synthetic(Format):
    """Files that are listed and never read."""

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        """The file's position in the dataset, which ends its seed, as decimal text."""
        yield b"%d" % noise.seed[-1]

    def count_samples(self, source: Source) -> int:
        return self.dataset.num_samples_per_file

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        yield count
