"""Datagen to memory beside fio, and the share of fio's rate that making the bytes leaves it.

fio writes one buffer again and again. datagen also makes each byte and its checksum, on the same
cores.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import raydlio
from benchmarks.common.figure import Figure, beside, medians
from benchmarks.common.fio import fio_like_datagen
from benchmarks.common.options import require_programs
from raydlio.formats.common.shapes import sample_shapes
from raydlio.formats.noise import Noise
from raydlio.formats.registry import open_format
from raydlio.rank.limits import usable_cpus
from raydlio.units import MIB
from tests.support.cluster import ray_cluster

TARGET = 0.6
FILES_A_CORE = 8
# A virtual machine may hand free memory back to its host within seconds, and is then slow to touch
# it again. Without a pause, a writer that starts at once would inherit the last one's warm pages.
PAUSE_S = 8


def by_datagen(workload, folder, cores):
    done = raydlio.datagen(workload, data_dir=folder, num_processes=cores, progress=False)
    return done.bytes_per_s


def by_fio(workload, folder, cores):
    return fio_like_datagen(folder, cores, FILES_A_CORE, workload.dataset.sample_bytes)


def unwritten(workload, _, cores):
    """The files' bytes are made and dropped."""
    encode = open_format(workload).encode
    shapes = sample_shapes(workload.dataset, range(workload.dataset.num_files_train))
    began = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        size_bytes = sum(pool.map(lambda shape: sum(map(len, encode(shape, Noise(1)))), shapes))
    return size_bytes / (time.perf_counter() - began)


def rate_of(write, pause_s, workload, cores):
    time.sleep(pause_s)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return write(workload, Path(folder), cores)


def measure(*, rounds: int = 5):
    require_programs("fio")
    cores = usable_cpus()
    turns = ((by_datagen, PAUSE_S), (by_fio, PAUSE_S), (by_fio, 0), (unwritten, 0))
    keys = {"dataset.num_files_train": cores * FILES_A_CORE, "dataset.record_length_bytes_stdev": 0}
    workload = raydlio.Workload.preset("unet3d", "b200").override(keys)
    with ray_cluster(["here"]) as cluster:
        os.environ.update(cluster.env)
        rates = [[rate_of(*turn, workload, cores) / MIB for turn in turns] for _ in range(rounds)]
    ours, fio, warm_fio, making = medians(rates)
    yield beside("Datagen to tmpfs, on new memory", ours, "MiB/s", "fio", fio, at_least=TARGET)
    yield beside("Datagen to tmpfs, with fio on pages just freed", ours, "MiB/s", "fio", warm_fio)
    yield Figure("Generating the bytes without writing them", making, "MiB/s")
    yield Figure("The share of fio's rate that generating leaves", making / (making + fio))
