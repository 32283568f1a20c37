"""A workload's keys, under DLIO's names, as frozen sections. Each is declared only here.

Every rank imports this module, so it imports no parser.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from raydlio.config.distribution import Distribution
from raydlio.config.value_types import (
    ELEMENT_BYTES,
    Amount,
    ByteRate,
    Bytes,
    Count,
    CountOrUnset,
    Credential,
    ElementType,
    FileName,
    Fraction,
    Means,
    Place,
    Positive,
    Precision,
    Range,
    Seconds,
    Shuffle,
    Size,
    Threads,
    Word,
)
from raydlio.units import GIB, MIB


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    tensor: Positive = 1
    """Ranks that share each layer."""
    pipeline: Positive = 1
    """Stages among which the layers are divided."""
    data: Annotated[CountOrUnset, Means(0, -1)] = -1
    """Copies of the model in the full job; -1 derives it from the number of ranks."""
    zero_stage: Annotated[int, Range(ge=0, le=3)] = 0
    """What the copies divide among themselves: 1 and 2 the optimizer, 3 the model too."""


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The shape from which a checkpoint's size is computed."""

    vocab_size: Positive = 32000
    """Tokens in the vocabulary."""
    hidden_size: Positive = 2048
    """The width of the hidden state."""
    ffn_hidden_size: Positive = 8192
    """The width of the feed-forward layers."""
    num_attention_heads: Positive = 32
    """Attention heads in a layer."""
    num_kv_heads: Positive = 8
    """Key and value heads in a layer."""


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    name: FileName = "default"
    """Names the results."""
    type: Word | None = None
    """`transformer` sizes checkpoints from the shape; other values are labels."""
    config: Place | None = None
    """A Hugging Face `config.json`, which sizes checkpoints in place of the shape. Not in DLIO."""
    model_size_bytes: Size = 10240
    """The checkpoint of a model that is not a transformer."""
    num_layers: CountOrUnset = -1
    """Above 0, checkpoints are made of layers."""
    model_datatype: Precision = "fp16"
    """The type of the weights."""
    optimizer_datatype: Precision = "fp32"
    """The type of the optimizer's state."""
    layer_parameters: tuple[Size, ...] = ()
    """Bytes of each tensor of a layer, in place of the shape."""
    optimization_groups: tuple[Size, ...] = ()
    """Bytes of each group of the optimizer, in place of the shape."""
    parallelism: Parallelism = Parallelism()
    transformer: Transformer = Transformer()


@dataclass(frozen=True, kw_only=True)
class Workflow:
    """The phases that run."""

    generate_data: bool = False
    """Write the dataset first."""
    train: bool = True
    """Run the training epochs."""
    evaluation: bool = False
    """Read the validation files between epochs."""
    checkpoint: bool = False
    """Save checkpoints: during training, or with `train` off, alone."""


@dataclass(frozen=True, kw_only=True)
class Hdf5Section:
    chunk_dims: tuple[Positive, ...] = ()
    """The chunk shape, sample axis included; empty is contiguous."""
    max_shape: tuple[Positive, ...] = ()
    """The largest shape of a sample."""
    num_dset_per_record: Positive = 1
    """Datasets that one sample is divided among."""


@dataclass(frozen=True, kw_only=True)
class ParquetColumn:
    name: str = "data"
    """The column's name."""
    dtype: Word = "float32"
    """A numpy type, `list`, `string` or `binary`."""
    size: Positive = 1
    """Values in each row."""
    read: bool = True
    """Has no effect, as in DLIO. `storage_options.columns` chooses what is read."""

    @property
    def size_bytes(self) -> int:
        """Of one row. DLIO counts 4 bytes a value for the types that have no fixed size."""
        return self.size * ELEMENT_BYTES.get(self.dtype, 4)


@dataclass(frozen=True, kw_only=True)
class ParquetSection:
    columns: tuple[ParquetColumn, ...] = ()
    """Empty gives one column, `data`, of the record's length."""
    row_group_size: Positive = 1024
    """Rows in a row group."""
    generation_batch_size: Count = 0
    """Rows in one write; 0 is a row group."""


def file_extension(format_name: str, compression: str) -> str:
    """Of generated files. DLIO's formats go by their names alone, compressed or not."""
    extension = {"webdataset": "tar", "tokens": "bin"}.get(format_name, format_name)
    if format_name in ("webdataset", "jsonl"):
        return extension + {"gzip": ".gz", "zstd": ".zst"}.get(compression, "")
    return extension


@dataclass(frozen=True, kw_only=True)
class Dataset:
    data_folder: Place = "./data/"
    """The folder or URI that holds `train/` and `valid/`; `--data-dir` replaces it."""
    format: Word = "tfrecord"
    """The file format, such as `npz`, `parquet` or a plug-in's."""
    num_files_train: Count = 8
    """Training files, over all ranks."""
    num_files_eval: Count = 0
    """Evaluation files, over all ranks."""
    num_samples_per_file: Positive = 1
    """Samples in each file, for training and evaluation alike."""
    record_length_bytes: Annotated[Amount, Range(ge=1), Bytes] = 65536
    """The mean size of a sample; it may have a fraction."""
    record_length_bytes_stdev: Annotated[Amount, Bytes] = 0
    """Its spread between files, at most 4 times the size. A preset's stays if the size changes."""
    record_dims: tuple[Positive, ...] = ()
    """A sample's shape, in place of its length."""
    record_element_type: ElementType = "uint8"
    """The numpy type of a sample's elements."""
    num_subfolders_train: Count = 0
    """Subfolders of `train/`; 0 and 1 give a flat folder."""
    num_subfolders_eval: Count = 0
    """Subfolders of `valid/`; 0 and 1 give a flat folder."""
    file_prefix: FileName = "img"
    """The start of every file's name."""
    compression: Literal["none", "gzip", "lzf", "bz2", "zip", "xz", "snappy", "lz4", "zstd"] = (
        "none"
    )
    """How files are compressed; each format takes some of the methods."""
    compression_level: Annotated[int, Range(ge=0, le=22)] = 4
    """The level, for the methods that have one."""
    skip_listing: bool = False
    """Compute the files' names in place of listing them."""
    num_files_generated: Count = 0
    """With `skip_listing`, the count in the files' names where it is above `num_files_train`."""
    listing_validation_interval: Count = 1000
    """Without a listing, every so many files are checked to exist; 0 checks none."""
    file_pattern: Place | None = None
    """Read only this glob below `data_folder`, or this one file. Not in DLIO."""
    train_split: Literal["auto", "train", "validation", "test", "all"] = "auto"
    """The files to train on; `auto` is the train split, or else those in none. Not in DLIO."""
    samples_vary: bool = False
    """`num_samples_per_file` is only the mean of your own files. Not in DLIO."""
    read_only: bool = False
    """The files are your own, so `datagen` refuses the workload. Not in DLIO."""
    hdf5: Hdf5Section = Hdf5Section()
    parquet: ParquetSection = ParquetSection()

    @property
    def extension(self) -> str:
        return file_extension(self.format, self.compression)

    @property
    def has_one_sample_a_file(self) -> bool:
        return self.num_samples_per_file == 1 and not self.samples_vary

    @property
    def item_bytes(self) -> int:
        return 1 if self.format in ("jpeg", "png") else ELEMENT_BYTES[self.record_element_type]

    @property
    def sample_bytes(self) -> float:
        """The configured size of a sample, by which DLIO turns samples/s into MB/s."""
        if self.format == "parquet" and self.parquet.columns:
            return sum(column.size_bytes for column in self.parquet.columns)
        if self.record_dims:
            return math.prod(self.record_dims) * self.item_bytes
        return self.record_length_bytes


@dataclass(frozen=True, kw_only=True)
class Reader:
    data_loader: (
        Literal[
            "pytorch", "tensorflow", "huggingface", "dali", "native_dali", "synthetic", "custom"
        ]
        | None
    ) = None
    """With the format and the storage, it chooses the loader that is modelled."""
    delivery: Literal["ordered", "any"] = "ordered"
    """`any` makes a batch of whichever samples have arrived, in any order. Not in DLIO."""
    batch_size: Positive = 1
    """Samples a step, on each rank."""
    batch_size_eval: Positive = 1
    """Samples an evaluation step, on each rank."""
    read_threads: Threads = 1
    """Readers of each rank; 0 reads inside the loop."""
    write_threads: Annotated[Threads, Means(0, 1)] = 1
    """Writers of each datagen rank; 1 is automatic."""
    prefetch_size: Count = 2
    """Batches read ahead."""
    computation_threads: Annotated[Threads, Means(0, 1)] = 1
    """Batches that tf.data parses at once, which add to those read ahead."""
    file_shuffle: Shuffle = "off"
    """Whether the files change order and rank each epoch."""
    sample_shuffle: Shuffle = "off"
    """Whether the samples change order each epoch."""
    transfer_size: Size | None = None
    """Bytes in one read request. 0 leaves the size to the loader, as no value does."""
    odirect: bool = False
    """Read with O_DIRECT, which bypasses the page cache."""
    download: bool = False
    """Fetch whole mds or litdata shards ahead, also from a filesystem. Not in DLIO."""
    preprocess_time: Distribution = field(default_factory=Distribution)
    """Time that a reader sleeps for each sample."""
    verify: bool = False
    """Also check the format's checksums. Not in DLIO."""
    buffer_budget_bytes: Annotated[Positive, Bytes] = 256 * MIB
    """A rank's memory for objects held whole; more are dropped as they arrive. Not in DLIO."""
    evict: bool = True
    """Keep the dataset and checkpoints out of the page cache. Not in DLIO."""
    drop_caches: bool = False
    """Before each epoch, empty each host's page and metadata caches; needs root. Not in DLIO."""


@dataclass(frozen=True, kw_only=True)
class Train:
    epochs: Positive = 1
    """Passes over the dataset."""
    computation_time: Distribution = field(default_factory=Distribution)
    """Time slept in each step, in place of the accelerator's work."""
    total_training_steps: CountOrUnset = -1
    """Above 0, the most steps of each epoch. The dataset must hold that many."""
    seed: Count = 123
    """The seed of the shuffles."""
    seed_change_epoch: bool = True
    """Shuffle differently each epoch."""


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    eval_time: Distribution = field(default_factory=Distribution)
    """Time slept in each evaluation step."""
    eval_after_epoch: Annotated[Count, Means(0, 1)] = 1
    """The first epoch that an evaluation follows, counting from 1."""
    epochs_between_evals: Annotated[Count, Means(0, 1)] = 1
    """Epochs from one evaluation to the next."""


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    checkpoint_folder: Place = "./checkpoints/"
    """The folder or URI for checkpoints; `--checkpoint-folder` replaces it."""
    checkpoint_after_epoch: Positive = 1
    """The first epoch that a checkpoint follows, counting from 1."""
    epochs_between_checkpoints: Positive = 1
    """Epochs from one checkpoint to the next."""
    steps_between_checkpoints: Annotated[CountOrUnset, Means(0, -1)] = -1
    """Above 0, save every so many steps of each epoch, in place of the schedule by epochs."""
    num_checkpoints_write: CountOrUnset = -1
    """Saves of a checkpoint-only run; 0 and -1 skip them."""
    num_checkpoints_read: CountOrUnset = -1
    """Loads of a checkpoint-only run; 0 and -1 skip them."""
    time_between_checkpoints: Annotated[Seconds, Means(-1, 0)] = 0.0
    """Seconds slept before each save and each load, untimed; -1 is also 0."""
    mode: Literal["default", "subset"] = "default"
    """In `subset` the ranks act as the first ranks of the full job."""
    fsync: bool = False
    """Flush each file to storage inside the timing. Unset, it is true for a model of your own."""
    recovery_rank_shift: bool = False
    """Each rank loads what a rank of the next host saved."""
    rank_sync: bool = False
    """Has no effect: the timer always waits for all ranks."""
    scale: Fraction = 1.0
    """Shrinks every file by this factor for a trial, and marks the result. Not in DLIO."""
    background: bool = False
    """Save while training goes on. Not in DLIO."""
    copy_bytes_per_s: ByteRate = 10 * GIB
    """How fast a background save copies a rank's state off its accelerator. Not in DLIO."""
    layout: Literal["deepspeed", "dcp"] = "deepspeed"
    """DeepSpeed's files as DLIO writes them, or torch.distributed.checkpoint's. Not in DLIO."""
    shard_group: Count = 0
    """With `dcp`, the data-parallel ranks that share one replica (HSDP); 0 is all. Not in DLIO."""


@dataclass(frozen=True, kw_only=True)
class StorageOptionsSection:
    endpoint_url: Place | None = None
    """Becomes AWS_ENDPOINT_URL."""
    endpoint_uris: tuple[Place, ...] | None = None
    """Several endpoints to spread the ranks over; becomes S3_ENDPOINT_URIS."""
    access_key_id: Credential | None = field(default=None, repr=False)
    """Becomes AWS_ACCESS_KEY_ID."""
    secret_access_key: Credential | None = field(default=None, repr=False)
    """Becomes AWS_SECRET_ACCESS_KEY."""
    region: str | None = None
    """Becomes AWS_REGION."""
    uri_scheme: Word | None = None
    """Put before `storage_root`; unset is `s3`."""
    prefetch_window: Positive | None = None
    """Requests that each reader keeps ahead."""
    prefetch_workers: Positive | None = None
    """Row-group reads in flight."""
    range_concurrency: Annotated[Threads, Means(0, 1)] = 4
    """Ranges of one large object in flight, as `S3DLIO_RANGE_CONCURRENCY` sets. Not in DLIO."""
    max_outstanding: Positive = 1024
    """With s3dlio, a further limit on the row-group reads in flight."""
    stagger_workers: bool = True
    """Workers that fetch in chunks start one step apart."""
    coalesce_rgs: Positive | None = None
    """Adjacent row groups in one read."""
    columns: tuple[Count | str, ...] | None = None
    """The parquet columns to read, by position or name."""


@dataclass(frozen=True, kw_only=True)
class StorageSection:
    storage_type: Literal["local_fs", "parallel_fs", "direct_fs", "s3", "s3dlio", "aistore"] = (
        "local_fs"
    )
    """How `storage_root` and `data_folder` make a location."""
    storage_root: Place = "./"
    """A folder, or with `s3` the bucket, which then holds the checkpoints too."""
    storage_library: Literal["s3dlio", "minio", "s3torchconnector", "direct"] | None = None
    """The library of DLIO's whose pattern of reads is followed; s3dlio makes the requests."""
    storage_options: StorageOptionsSection = StorageOptionsSection()


@dataclass(frozen=True, kw_only=True)
class Metric:
    au: Annotated[float, Range(ge=0, le=1)] = 0.9
    """The share of time that accelerators must be busy for a run to pass."""


@dataclass(frozen=True, kw_only=True)
class MetricWindow:
    """Steps at each end of an epoch that the metrics leave out."""

    exclude_start_steps: Count = 1
    """Steps at the start of each epoch that the metrics leave out."""
    exclude_end_steps: Count = 0
    """Steps at the end of each epoch that the metrics leave out."""


@dataclass(frozen=True, kw_only=True)
class Output:
    folder: Place | None = None
    """Where the results go."""
    max_step_records: Count = 2_000_000
    """Above this many steps, over all ranks, only a sample is kept one by one. 0 keeps all."""
    metric: MetricWindow = MetricWindow()


@dataclass(frozen=True, kw_only=True)
class WorkloadKeys:
    """The fields of a `Workload`. Two are equal when their keys are, wherever they came from."""

    model: ModelSection = ModelSection()
    workflow: Workflow = Workflow()
    dataset: Dataset = Dataset()
    reader: Reader = Reader()
    train: Train = Train()
    evaluation: Evaluation = Evaluation()
    checkpoint: Checkpoint = Checkpoint()
    storage: StorageSection = StorageSection()
    metric: Metric = Metric()
    output: Output = Output()

    # Where the workload came from. Fields that are not compared are not keys.
    notes: tuple[str, ...] = field(default=(), compare=False)
    """One-line remarks for the user."""
    accelerator: str | None = field(default=None, compare=False)
    preset_name: str | None = field(default=None, compare=False)
    overrides: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """What `override` was given, under the current spelling of each key, with secrets masked."""
    base_dir: str | None = field(default=None, compare=False)
    """The absolute folder of the YAML file."""
    given_keys: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The keys that were set, as opposed to left at their defaults."""
