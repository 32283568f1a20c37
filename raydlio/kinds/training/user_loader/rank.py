"""On a rank: imports the user's loader, steps through what it returns, and meters what it uses."""

from __future__ import annotations

import contextlib
import gc
import operator
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any, NamedTuple

import psutil

from raydlio.config.workload import Workload
from raydlio.errors import RaydlioError, RunError, UsageError
from raydlio.kinds.training.steps import Epoch, StepRecorder, accelerator_for, step_loop
from raydlio.kinds.training.user_loader import guardian
from raydlio.kinds.training.user_loader.sources import LoaderFunction, Sources
from raydlio.rank.context import RankContext
from raydlio.rank.descendants import adopt_orphans, end_descendants
from raydlio.rank.kernel import HostMeter, queued_for_cpu_s
from raydlio.rank.scratch import new_folder
from raydlio.units import counted

DATA_DIR_VARIABLE = "RAYDLIO_DATA_DIR"
_PATIENCE = 5  # In stall timeouts: importing a framework or opening a dataset shows no progress.
_LEAST_INTERVAL_S = 0.25
_METERING_SHARE = 0.01
_END = object()


class Usage(NamedTuple):
    """What a rank and its worker processes have used, by the kernel's counters."""

    cpu_s: float = 0.0
    read_bytes: int = 0
    """From files, less what was written: workers pass their batches on through pipes."""
    fetched_bytes: int = 0
    """From devices and network filesystems, and not from the page cache. Includes mapped files."""


class UsageMeter:
    def __init__(self, rank_pids: Collection[int], is_leader: bool, guardian_pid: int) -> None:
        """A host's first rank also counts its network, and Ray's workers, where Ray Data reads."""
        self._rank_pids, self._is_leader = rank_pids, is_leader
        self._guardian_pid = guardian_pid
        self._host = HostMeter()
        self._known: dict[psutil.Process, Usage] = {}
        self._ray_workers: dict[psutil.Process, Usage] = {}
        self._before, self._network_before = Usage(), 0
        self._queued: dict[psutil.Process, float] = {}
        self._queued_before = 0.0
        self.workers = 0
        """The most processes, besides the rank, that were at work at one time."""

    def start(self) -> None:
        self._before, self._network_before = self._total(), self._network()
        self._queued_before = sum(self._queued.values())

    def sample(self) -> Usage:
        """The usage since `start`."""
        now, before = self._total(), self._before
        return Usage(
            now.cpu_s - before.cpu_s,
            now.read_bytes - before.read_bytes,
            now.fetched_bytes - before.fetched_bytes,
        )

    def queued_s(self) -> float:
        """How long the step loop and the workers' main threads have waited for a CPU."""
        return sum(self._queued.values()) - self._queued_before

    def network_bytes(self) -> int:
        return self._network() - self._network_before

    def _network(self) -> int:
        return int(self._host.sample().network_in_bytes) if self._is_leader else 0

    def _total(self) -> Usage:
        """The kernel adds a child's counters to its parent's once that has waited for it."""
        me = psutil.Process()
        workers = (each for each in me.children(recursive=True) if each.pid != self._guardian_pid)
        family, earlier = (me, *workers), self._known | self._ray_workers
        self._known = {each: _usage(each) or earlier.get(each, Usage()) for each in family}
        if self._is_leader and "ray.data" in sys.modules:
            found = ((each, _usage(each)) for each in self._other_ray_workers())
            self._ray_workers |= {each: usage for each, usage in found if usage}
        now = self._known | self._ray_workers
        for process in now:
            thread = "/proc/thread-self" if process == me else f"/proc/{process.pid}"
            self._queued[process] = queued_for_cpu_s(thread) or self._queued.get(process, 0.0)
        busy = [p for p, u in now.items() if p != me and u != earlier.get(p, Usage()) and earlier]
        self.workers = max(self.workers, len(busy))
        return Usage(*map(sum, zip(*now.values(), strict=True)))

    def _other_ray_workers(self) -> Iterator[psutil.Process]:
        for process in psutil.Process(os.getppid()).children():
            with contextlib.suppress(psutil.Error):
                if process.pid not in self._rank_pids and "ray::" in "".join(process.cmdline()[:1]):
                    yield process


def _usage(process: psutil.Process) -> Usage | None:
    try:
        cpu, io = process.cpu_times(), process.io_counters()
    except psutil.Error:  # It has just ended.
        return None
    return Usage(sum(cpu[:4]), io.read_chars - io.write_chars, io.read_bytes)


@dataclass(frozen=True)
class EpochUsage:
    usage: Usage
    bytes_read: int
    workers: int
    queued_s: float
    """After the first batch."""
    first_cpu_s: float
    """The part of `usage.cpu_s` until the first batch."""
    planned_s: float

    def added(self, other: EpochUsage) -> EpochUsage:
        return EpochUsage(
            Usage(*map(operator.add, self.usage, other.usage)),
            self.bytes_read + other.bytes_read,
            max(self.workers, other.workers),
            self.queued_s + other.queued_s,
            self.first_cpu_s + other.first_cpu_s,
            self.planned_s + other.planned_s,
        )


@dataclass
class _Installed:
    function: LoaderFunction
    workload: Workload
    steps: StepRecorder
    meter: UsageMeter
    iterable: Iterable[Any] = ()


class UserBatches:
    """A `BatchSource` of any iterable."""

    def __init__(self, iterable: Iterable[Any], steps: int, meter: UsageMeter) -> None:
        self._iterable, self._steps, self._meter = iterable, steps, meter
        self._iterator: Iterator[Any] = iter(())
        self._taken, self._next_sample_at = 0, 0.0
        self.usage, self.bytes_read = Usage(), 0
        self.first_cpu_s = self.first_queued_s = 0.0

    def start(self) -> None:
        with _users_code(RunError, "the loader"):
            self._iterator = iter(self._iterable)

    def next_batch(self) -> None:
        with _users_code(RunError, "the loader"):
            self._batch = next(self._iterator, _END)  # Held during the step, as training would.
        if self._batch is _END:
            raise RunError(
                f"the loader ended after {counted(self._taken, 'step')} of {self._steps:,}",
                "Every rank needs as many batches, or a real job would hang here. Lower --steps, "
                "or share the data out evenly.",
            )
        self._taken += 1

    def refill(self) -> None:
        if (began := perf_counter()) >= self._next_sample_at:
            self._sample()
            if self._taken == 1:
                self.first_cpu_s, self.first_queued_s = self.usage.cpu_s, self._meter.queued_s()
            took_s = perf_counter() - began
            self._next_sample_at = began + max(_LEAST_INTERVAL_S, took_s / _METERING_SHARE)

    def close(self, wait: bool = False) -> None:
        if wait:
            self._sample()
            self._iterable = self._iterator = iter(())  # A loader then joins its workers.
            self._batch = None
            self._sample()

    def _sample(self) -> None:
        self.usage = usage = self._meter.sample()
        counts = (usage.read_bytes, usage.fetched_bytes, self._meter.network_bytes())
        self.bytes_read = max(self.bytes_read, *counts)


def install(context: RankContext, sources: Sources, data_dir: str | None) -> None:
    """Put the loader's files on this rank's import path, and start its workers' guardian."""
    folder = context.state[Path] = Path(new_folder(tempfile.gettempdir()))
    with contextlib.suppress(PermissionError):  # It leads a session, and so a group, already.
        os.setpgid(0, 0)
    adopt_orphans()
    command = [sys.executable, "-I", "-S", guardian.__file__, str(os.getpid()), str(folder)]
    context.state[subprocess.Popen] = subprocess.Popen(command)
    for name, content in sources.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    sys.path.insert(0, str(folder))
    with contextlib.suppress(OSError):  # Another host need not have it.
        os.chdir(sources.working_dir)
    if data_dir:
        os.environ[DATA_DIR_VARIABLE] = data_dir
    _begin(context, "importing the loader")


def load(
    context: RankContext,
    sources: Sources,
    function: LoaderFunction | None,
    workload: Workload,
    rank_pids: Sequence[int],
    ship: Callable[[ModuleType], None],
) -> None:
    if not function:
        with _users_code(UsageError, f"importing {sources.module}"):
            module = import_module(sources.module)
        if not callable(function := getattr(module, sources.function, None)):
            own = (
                n for n, v in vars(module).items() if getattr(v, "__module__", 0) == sources.module
            )
            raise UsageError(
                f"{sources.module} has no function {sources.function}",
                f"It defines: {', '.join(own) or 'none'}.",
            )
    folder = str(context.state[Path])
    for module in list(sys.modules.values()):  # So that Ray Data's workers get the code too.
        if str(vars(module).get("__file__") if module else "").startswith(folder):
            ship(module)
    meter = UsageMeter(rank_pids, not context.local_rank, context.state[subprocess.Popen].pid)
    context.state[_Installed] = _Installed(
        function, workload, StepRecorder(context, workload), meter
    )
    gc.freeze()


def open_epoch(context: RankContext, number: int) -> int | None:
    """Call the user's function. Returns the length of what it gave, if that has one."""
    own: _Installed = context.state[_Installed]
    _begin(context, "calling the loader")
    with _users_code(RunError, "the loader's function"):
        own.iterable = own.function(context.rank, context.ranks, number - 1)
    if not any(hasattr(own.iterable, name) for name in ("__iter__", "__getitem__")):
        raise UsageError(
            f"the loader's function returned {type(own.iterable).__name__}, which is not iterable",
            "Return the batches: a DataLoader, a generator or a list.",
        )
    with contextlib.suppress(TypeError, NotImplementedError):  # A DataLoader of a stream has none.
        return len(own.iterable) if isinstance(own.iterable, Sized) else None
    return None


def run_epoch(context: RankContext, epoch: Epoch) -> EpochUsage:
    own: _Installed = context.state[_Installed]
    batches, own.iterable = UserBatches(own.iterable, epoch.steps, own.meter), ()
    context.activity.begin("train", epoch.number)
    accelerator = accelerator_for(context, own.workload, epoch)
    own.meter.start()
    context.meet()
    step_loop(context, epoch, batches, accelerator, own.steps)
    return EpochUsage(
        batches.usage,
        batches.bytes_read,
        own.meter.workers,
        own.meter.queued_s() - batches.first_queued_s,
        batches.first_cpu_s,
        accelerator.planned_s,
    )


def end_workers(context: RankContext) -> None:
    context.state.pop(_Installed, None)
    if folder := context.state.pop(Path, None):
        end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _begin(context: RankContext, phase: str) -> None:
    context.activity.begin(phase)
    context.activity.rest(_PATIENCE * context.stall_timeout_s)


@contextlib.contextmanager
def _users_code(kind: type[RaydlioError], what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, contextlib.__file__):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        first = "".join(f": {line}" for line in str(error).splitlines()[:1])
        raise kind(f"{what} raised {type(error).__name__}{first}", text) from None
