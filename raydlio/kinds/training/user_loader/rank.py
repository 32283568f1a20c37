"""On a rank: imports the user's loader, and steps through what it returns."""

from __future__ import annotations

import contextlib
import functools
import gc
import operator
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from raydlio.config.environment import Environment
from raydlio.config.workload import Workload
from raydlio.errors import RunError, UsageError
from raydlio.kinds.training.steps import Epoch, StepRecorder, accelerator_for, step_loop
from raydlio.kinds.training.user_loader import guardian
from raydlio.kinds.training.user_loader.arguments import keywords_of, require_taken, signature_of
from raydlio.kinds.training.user_loader.batches import TrialBatches, UserBatches, users_code
from raydlio.kinds.training.user_loader.metering import Usage, UsageMeter
from raydlio.kinds.training.user_loader.sources import LoaderFunction, Sources
from raydlio.rank.context import RankContext
from raydlio.rank.descendants import adopt_orphans, end_descendants
from raydlio.rank.masked_output import mask_output
from raydlio.rank.scratch import new_folder

DATA_DIR_VARIABLE = "RAYDLIO_DATA_DIR"
_PATIENCE = 5  # In stall timeouts: importing a framework or opening a dataset shows no progress.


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


@dataclass(frozen=True, kw_only=True)
class TrialFacts:
    """What a rank saw before and after a trial's steps."""

    steps: int
    """Those that had a batch."""
    length: int | None
    """The loader's number of batches, if they came to their end."""
    batches: int
    bytes_read: int
    fetched_bytes: int
    """These three are of all its time."""
    start_s: float
    start_cpu_s: float
    start_bytes: int
    later_batches: int
    later_cpu_s: float
    """These two are of the time after its start."""
    supply_share: float | None
    is_supply_measured: bool
    memory_bytes: int


@dataclass
class _Installed:
    function: LoaderFunction
    workload: Workload
    steps: StepRecorder
    meter: UsageMeter
    iterable: Iterable[Any] = ()


def install(
    context: RankContext, sources: Sources, data_dir: str | None, secrets: frozenset[str]
) -> None:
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
    if secrets:
        mask_output(Environment(withheld=secrets))
    _begin(context, "importing the loader")


def load(
    context: RankContext,
    sources: Sources,
    function: LoaderFunction | None,
    arguments: Mapping[str, Any],
    workload: Workload,
    rank_pids: Sequence[int],
    ship: Callable[[ModuleType], None],
) -> dict[str, int | None]:
    """Returns the function's keywords, each with its value if that is a whole number."""
    function = function or _imported(sources)
    keywords: dict[str, Any] = {}
    if signature := signature_of(function):
        require_taken(sources.name, signature, list(arguments))
        keywords = keywords_of(signature)
    folder = str(context.state[Path])
    for module in list(sys.modules.values()):  # So that Ray Data's workers get the code too.
        if str(vars(module).get("__file__") if module else "").startswith(folder):
            ship(module)
    meter = UsageMeter(rank_pids, not context.local_rank, context.state[subprocess.Popen].pid)
    context.state[_Installed] = _Installed(
        functools.partial(function, **arguments), workload, StepRecorder(context, workload), meter
    )
    gc.freeze()
    return {k: v if type(v) is int else None for k, v in {**keywords, **arguments}.items()}


def open_epoch(context: RankContext, epoch: int) -> int | None:
    """Call the user's function. Returns the length of what it gave, if that has one."""
    own: _Installed = context.state[_Installed]
    _begin(context, "calling the loader")
    with users_code(RunError, "the loader's function"):
        own.iterable = own.function(context.rank, context.ranks, epoch)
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
    return _usage_of(batches, own.meter, accelerator.planned_s)


def start_trial(context: RankContext, steps: int) -> int:
    """Takes the first batch. Returns the number of workers."""
    own: _Installed = context.state[_Installed]
    step_s = own.workload.train.computation_time.mean_s
    batches = context.state[TrialBatches] = TrialBatches(own.iterable, steps, own.meter, step_s)
    own.iterable = ()
    _begin(context, "starting the loader")
    batches.warm_up(1, context.activity)
    return own.meter.workers


def run_trial(context: RankContext, epoch: Epoch, untimed_steps: int) -> EpochUsage:
    own: _Installed = context.state[_Installed]
    batches: TrialBatches = context.state[TrialBatches]
    if not batches.has_ended:
        batches.warm_up(untimed_steps, context.activity)
    accelerator = accelerator_for(context, own.workload, epoch)
    batches.on_end = accelerator.stop
    context.meet()
    context.activity.begin("train", epoch.number)
    own.meter.start()
    step_loop(context, epoch, batches, accelerator, own.steps)
    return _usage_of(batches, own.meter, accelerator.planned_s)


def sprint(context: RankContext, count: int) -> tuple[bool, bool]:
    """Returns whether the supply is known, and whether the batches have ended."""
    batches: TrialBatches = context.state[TrialBatches]
    context.activity.begin("using up the loader's prefetch")
    return batches.sprint(count, context.activity), batches.has_ended


def end_trial(context: RankContext) -> TrialFacts:
    batches: TrialBatches = context.state.pop(TrialBatches)
    batches.end()
    later_batches = batches.taken + batches.after
    return TrialFacts(
        steps=batches.taken,
        length=batches.before + later_batches if batches.has_ended else None,
        batches=batches.before + later_batches,
        bytes_read=batches.start_bytes + batches.bytes_read,
        fetched_bytes=batches.at_start.fetched_bytes + batches.usage.fetched_bytes,
        start_s=batches.start_s,
        start_cpu_s=batches.at_start.cpu_s,
        start_bytes=batches.start_bytes,
        later_batches=later_batches,
        later_cpu_s=batches.usage.cpu_s,
        supply_share=batches.supply.share(),
        is_supply_measured=batches.supply.is_measured(),
        memory_bytes=batches.memory_bytes,
    )


def end_workers(context: RankContext) -> None:
    context.state.pop(_Installed, None)
    if folder := context.state.pop(Path, None):
        end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


def _imported(sources: Sources) -> LoaderFunction:
    with users_code(UsageError, f"importing {sources.module}"):
        module = import_module(sources.module)
    function: LoaderFunction | None = getattr(module, sources.function, None)
    if not callable(function):
        own = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == sources.module)
        raise UsageError(
            f"{sources.module} has no function {sources.function}",
            f"It defines: {', '.join(own) or 'none'}.",
        )
    return function


def _usage_of(batches: UserBatches, meter: UsageMeter, planned_s: float) -> EpochUsage:
    return EpochUsage(
        batches.usage,
        batches.bytes_read,
        meter.workers,
        batches.queued_s,
        batches.first_cpu_s,
        planned_s,
    )


def _begin(context: RankContext, phase: str) -> None:
    context.activity.begin(phase)
    context.activity.rest(_PATIENCE * context.stall_timeout_s)
