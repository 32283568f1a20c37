"""The keys of a workload, derived from its declarations, and DLIO's other spellings."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any, get_type_hints

from raydlio.config.distribution import Distribution
from raydlio.config.masking import MASK
from raydlio.config.schema import WorkloadKeys


def key_fields(section: Any) -> list[Field[Any]]:
    return [field for field in fields(section) if field.compare]


def declared_keys(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key under a section, with its annotation."""
    hints = get_type_hints(section, include_extras=True)
    for field in key_fields(section):
        hint = hints[field.name]
        if is_dataclass(hint) and hint is not Distribution:
            yield from declared_keys(hint, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, hint


_DECLARED = dict(declared_keys(WorkloadKeys))
_PARAMETERS = dict(declared_keys(Distribution))

TIMES = tuple(key for key, hint in _DECLARED.items() if hint is Distribution)

# A time is given as a number, as a map of parameters, or with a sibling `_stdev` key.
KINDS: dict[str, Any] = {
    **_DECLARED,
    **{time + suffix: _PARAMETERS["mean"] for time in TIMES for suffix in ("", "_stdev")},
    **{f"{time}.{name}": hint for time in TIMES for name, hint in _PARAMETERS.items()},
}

RENAMED = {
    "dataset.record_length": "dataset.record_length_bytes",
    "dataset.record_length_stdev": "dataset.record_length_bytes_stdev",
    "dataset.record_length_resize": "dataset.record_length_bytes_resize",
    "model.model_size": "model.model_size_bytes",
    "checkpoint.model_size": "model.model_size_bytes",
    "checkpoint.num_layers": "model.num_layers",
    "checkpoint.layer_parameters": "model.layer_parameters",
    "checkpoint.optimization_groups": "model.optimization_groups",
    "checkpoint.tensor_parallelism": "model.parallelism.tensor",
    "checkpoint.pipeline_parallelism": "model.parallelism.pipeline",
    "storage.endpoint_uris": "storage.storage_options.endpoint_uris",
    "storage.storage_options.storage_library": "storage.storage_library",
    "storage.storage_options.prefetch": "storage.storage_options.prefetch_workers",
}


def _under(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


# DLIO's keys that have no meaning here. Each stands for all keys below it too.
IGNORED = frozenset(
    [
        *_under("", "framework profiling logging hydra"),
        *_under("workflow.", "profiling debug query"),
        *_under("output.", "log_file"),
        *_under(
            "dataset.",
            "record_length_bytes_resize record_element_bytes keep_files generation_buffer_size "
            "enable_chunking chunk_size data_gen_method parquet.use_s3dlio_gen parquet.read_mode "
            "total_disk_bytes",
        ),
        *_under(
            "reader.",
            "shuffle_size read_type multiprocessing_context pin_memory "
            "dont_use_mmap transformed_record_dims transformed_record_element_type file_access "
            "data_loader_sampler",
        ),
        *_under("checkpoint.", "randomize_tensor ksm type checkpoint_mechanism"),
        *_under(
            "storage.",
            "post_generation_settle_seconds load_balance_strategy use_mpi_endpoint_distribution "
            "s3_force_path_style",
        ),
        *_under(
            "storage.storage_options.",
            "s3_force_path_style s3_max_attempts s3_profile use_full_object_uri secure "
            "footer_cap footer_batch_size decode decode_output "
            "sim_log_secs",
        ),
    ]
)

# DLIO's keys that would change what is measured, each with what happens here instead.
NOT_FOLLOWED = {
    "reader.data_loader_classname": "the class is not loaded, and raydlio's own loader reads",
    "reader.reader_classname": "the class is not loaded, and raydlio's own reader reads",
    "checkpoint.checkpoint_mechanism_classname": (
        "the class is not loaded, and raydlio writes the checkpoints itself"
    ),
    "dataset.parquet.partition_by": "files have the standard names, in no Hive tree",
    "storage.storage_options.simulate_io": "the reads are real; null:// gives a run without any",
}

_SPELLINGS = sorted({*KINDS, *RENAMED, *IGNORED, *NOT_FOLLOWED})

SECTIONS = frozenset(
    key.rsplit(".", depth)[0] for key in _SPELLINGS for depth in range(1, key.count(".") + 1)
)


def current_spelling(key: str) -> str:
    key = key.strip().lower().lstrip("+")
    if key == "workload" or key.startswith("workload."):
        key = key[len("workload.") :]
    if key.partition(".")[0] == "data_reader":
        key = key.removeprefix("data_")
    return RENAMED.get(key, key)


def is_ignored(key: str) -> bool:
    return any(key.rsplit(".", depth)[0] in IGNORED for depth in range(key.count(".") + 1))


def nearest_key(key: str) -> str | None:
    """The key most likely meant: misspelt, in the wrong section, or both."""

    def likeness(known: str) -> float:
        name, known_name = key.rpartition(".")[2], known.rpartition(".")[2]
        of_names = difflib.SequenceMatcher(None, name, known_name).ratio()
        return 0.75 * of_names + 0.25 * difflib.SequenceMatcher(None, key, known).ratio()

    key = key[:200]
    best = max([*_SPELLINGS, *sorted(SECTIONS)], key=likeness)
    return RENAMED.get(best, best) if likeness(best) >= 0.6 else None


def keys_under(section: str) -> list[str]:
    prefix = f"{section}." if section else ""
    below = (key.removeprefix(prefix) for key in KINDS if key.startswith(prefix))
    return list(dict.fromkeys(key.partition(".")[0] for key in below))


def flatten(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys. A time's distribution stays one value."""
    flat: dict[str, Any] = {}
    for name, value in section.items():
        if isinstance(value, Mapping) and prefix + name not in TIMES:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def to_plain(value: Any) -> Any:
    if isinstance(value, Distribution):
        return value.to_plain()
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if not is_dataclass(value):
        return value
    items = ((field, getattr(value, field.name)) for field in key_fields(value))
    return {
        field.name: to_plain(item) if field.repr or item is None else MASK for field, item in items
    }
