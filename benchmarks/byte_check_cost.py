"""What checking the bytes costs a rank: epochs with and without the check, taken in turns.

The files stay in the page cache and nothing is computed, so a read costs the least that it can.
"""

import statistics
import tempfile
import time
from typing import Annotated
from unittest import mock

from benchmarks.common.figure import Figure, beside
from raydlio import Workload
from raydlio.dataset import writer
from raydlio.dataset.names import Names
from raydlio.dataset.originals import DatasetOriginals
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training import rank as loop
from raydlio.kinds.training.diagnosis.totals import sampled_reads
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.rank import byte_check, byte_samples
from raydlio.rank.context import RankContext
from raydlio.rank.process import tune_process
from raydlio.storage.base import StorageOptions
from raydlio.units import KIB, MIB

TARGET_RATIO = 1.05
# The format, the files, the samples in each, a sample's bytes and the batch size.
CASES = {
    "npz files of 4 KiB": ("npz", 4096, 1, 4 * KIB, 64),
    "JPEG files of 128 KiB": ("jpeg", 4096, 1, 128 * KIB, 64),
    "npz files of 3 MiB": ("npz", 160, 1, 3 * MIB, 4),
    "npz files of 140 MiB": ("npz", 8, 1, 140 * MIB, 1),
    "TFRecord files of 64 MiB": ("tfrecord", 8, 600, 112 * KIB, 200),
}


class Rank:
    """Both sides use the same one, since where its buffers lie moves the time by some percent."""

    def __init__(self, workload, folder):
        self._workload, self._context = workload, RankContext()
        record = writer.recipe_of(workload).recovered(None)
        writer.set_up(self._context, workload, folder)
        writer.write(self._context, [record])
        self.originals = DatasetOriginals(location=folder, written_until=0, record=record)
        loop.set_up(self._context, workload, folder, StorageOptions())

    def read_s(self, passes, sampler=None):
        """The CPU time of an epoch that reads all files this many times."""
        workload, context = self._workload, self._context
        dataset, batch = workload.dataset, workload.reader.batch_size
        files, each = dataset.num_files_train, dataset.num_samples_per_file
        shard = PatternFiles(Names.of(workload, "train"), files, each).deal(files * each, 1)(0)
        orders = loop.Epoch(
            phase="train",
            number=1,
            steps=passes * files * each // batch,
            batch_size=batch,
            reading=plan_reading(workload, batch, objects=False),
            sampled_reads=sampled_reads(1, 1),
        )
        loop.prepare_epoch(context, orders, list(shard) * passes)
        context.steps.take()
        with mock.patch.object(context.state[loop.Trainer].reader, "_sampler", sampler):
            began_s = time.process_time()
            loop.run_epoch(context)
            return time.process_time() - began_s

    def check_s(self, sampler):
        """The CPU time of comparing. It then forgets the files, as if others were read next."""
        self._context.state[byte_samples.ByteSampler], began_s = sampler, time.process_time()
        assert not byte_check.check(self._context, self.originals).wrong
        for key in list(sampler.words):
            sampler.finish(key)
            del sampler.words[key]
        return time.process_time() - began_s


def _case(name, workload, folder, seconds, rounds):
    rank = Rank(workload, folder)
    rank.read_s(1)  # Fills the cache.
    passes = max(1, round(seconds / rank.read_s(1)))
    # A rank's first files are all checked, at a cost that does not grow with the run.
    sampler = rank.originals.sampler()
    first_s = rank.read_s(1, sampler) + rank.check_s(sampler) - rank.read_s(1)
    with mock.patch.multiple(byte_samples, FIRST_BYTES=0, _FIRST_HEADS=0):
        sampler = rank.originals.sampler()
    reads_s, checks_s = {None: [], sampler: []}, []
    for turn in range(rounds):
        for side in (None, sampler) if turn % 2 else (sampler, None):
            reads_s[side].append(rank.read_s(passes, side))
        checks_s.append(rank.check_s(sampler))
    off_s = statistics.median(reads_s[None])
    ratio = statistics.median(on / off for off, on in zip(*reads_s.values(), strict=True))
    on_s = ratio * off_s + statistics.mean(checks_s)  # Few epochs have a file to compare.
    on, off = (1e6 * each / passes / workload.dataset.num_files_train for each in (on_s, off_s))
    what = f"CPU time a file while checking the bytes, {name}"
    return beside(what, on, "µs", "without", off, at_most=TARGET_RATIO), first_s


def measure(*, seconds: Annotated[float, "the CPU time of an epoch"] = 0.1, rounds: int = 100):
    tune_process("none", 0)
    firsts_s = []
    for name, (file_format, files, samples, sample_bytes, batch) in CASES.items():
        dataset = {
            "format": file_format,
            "num_files_train": files,
            "num_samples_per_file": samples,
            "record_length_bytes": sample_bytes,
        }
        reader = {"batch_size": batch, "read_threads": 2, "evict": False}
        workload = Workload.from_dict(
            {"dataset": dataset, "reader": reader, "train": {"computation_time": 0}}
        )
        # The share of files that is checked falls in a long run. This measures it at its highest.
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(byte_samples, "_HALVING_BYTES", 1 << 60),
        ):
            figure, first_s = _case(name, workload, folder, seconds, rounds)
        firsts_s.append(first_s)
        yield figure
    yield Figure("CPU time of checking a rank's first files, at most", max(firsts_s), "s")
