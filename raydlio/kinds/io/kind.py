"""The benchmark of the storage's own ceiling, as the verbs and the studies know it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.settings import verb
from raydlio.kinds.io.driver import Io
from raydlio.kinds.io.figures import during, quantity_of_test
from raydlio.kinds.io.layout import Layout
from raydlio.kinds.io.result import IoResult
from raydlio.kinds.io.settings import IoSettings
from raydlio.kinds.io.sizing import sizing
from raydlio.kinds.io.view import plan_summary, view
from raydlio.results.base import Record
from raydlio.results.summary import Summary
from raydlio.results.troubles import troubles
from raydlio.results.view import View
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.fitting import SCRATCH_SHARE, Part, Room, Speed
from raydlio.runner.trials import is_not_poor

_OWN_SETTINGS = {
    "tests",
    "block_size",
    "depth",
    "file_size",
    "max_space",
    "shared_file",
    "write_share",
    "require",
}
_TESTING_SHARE = 0.25  # Of a part's time. The rest goes on trials and on removing the files.


def _plan(settings: IoSettings) -> Planned:
    job = Io(settings)
    names_hosts = bool(settings.named_hosts or settings.num_client_hosts)
    return Planned(job.plan, plan_summary(job.plan, job.location, job.knows_ranks, names_hosts))


def _recognises(given: Mapping[str, Any]) -> bool:
    return bool(_OWN_SETTINGS & given.keys())


class _IoPart(Part[IoSettings]):
    """The tests are shortened, and the files are shrunk."""

    is_ceiling = True

    def fit(self, room: Room) -> None:
        settings = self.written
        if "duration" not in self.given:
            fitting_s = _TESTING_SHARE * room.seconds / len(settings.chosen_tests)
            settings = replace(
                settings, duration=round(max(0.5, min(settings.duration, fitting_s)), 1)
            )
        space_bytes = settings.max_space or int(SCRATCH_SHARE * room.space_bytes)
        self.settings = replace(settings, max_space=space_bytes)
        job = Io(self.settings)
        self.data_bytes = job.ranks * job.plan.file_bytes if job.knows_ranks else space_bytes
        self._most_bytes = self.data_bytes
        room.require(self.data_bytes)

    def most_bytes(self, room: Room) -> float:
        return self._most_bytes

    def review(self, results: Sequence[Record]) -> None:
        stored = (each.io.stored_bytes for each in results if isinstance(each, IoResult))
        self.data_bytes = max(stored, default=self.data_bytes)

    def scored(self, view: View) -> View:
        """A ceiling is measured with the blocks and files that suit each storage."""
        own = ("file_bytes", "direct", *["block_bytes"] * ("block_size" not in self.given))
        settings = {key: value for key, value in view.settings.items() if key not in own}
        return replace(view, settings=settings)

    def learn(self, summary: Summary, speed: Speed) -> None:
        def rate(test: str) -> float | None:
            return score.mean if (score := summary.score(quantity_of_test(test).key)) else None

        speed.write_bytes_per_s = rate("write") or speed.write_bytes_per_s
        speed.read_bytes_per_s = rate("read") or speed.read_bytes_per_s
        speed.reads_per_s = rate("randread") or speed.reads_per_s
        read = summary.score(quantity_of_test("read").key)
        speed.is_read_limit = bool(read and not read.bound and not troubles(summary.warnings))

    def describe(self) -> str:
        return f"the storage's own ceiling: {', '.join(self.settings.chosen_tests)}"


IO = Benchmark(
    "io",
    IoResult,
    view,
    summary="measure the storage's own ceiling: bytes, IOPS and metadata",
    settings=IoSettings,
    job=Io,
    place="data_dir",
    plan=_plan,
    part=_IoPart,
    recipes=[Layout],
    during=during,
    sizing=sizing,
    meets_bar=lambda result: is_not_poor(result) and not result.io.slow_hosts,
    gate="require",
    recognises=_recognises,
    same_requests=("block_bytes", "random_block_bytes", "write_share", "shared_file"),
)


@verb(IoSettings)
def io(settings: IoSettings) -> IoResult:
    """Write, read and look up files in `data_dir` at full speed from every host, and remove them.

    With `require`, `result.io.meets_requirements` says whether the rates were reached. Raises as
    `run` does.
    """
    return IO.run(settings)
