"""Plays one scenario on a mount or a proxy of its own, and scores it."""

import contextlib
import shutil
from dataclasses import dataclass, replace

import raydlio
from benchmarks.verdicts import jobs, loads, planting, scoring
from benchmarks.verdicts.expected import expected
from benchmarks.verdicts.planter import Planter
from benchmarks.verdicts.said import compared, figures_of, said_by
from benchmarks.verdicts.scenarios import DAMAGE, Scenario
from benchmarks.verdicts.scoring import Score
from benchmarks.verdicts.stage import BUCKET
from tests.support.delays import Behaviour
from tests.support.remote_proxy import remote_proxy
from tests.support.slow_filesystem import slow_filesystem

_LOST_FILES = 240
_SHARED = {"share_hosts": True}  # Or the lanes would wait for each other, and that counts as hung.


@dataclass(frozen=True, kw_only=True)
class Outcome:
    scenario: Scenario
    score: Score | None = None
    """None if it crashed or hung, or its fault never struck."""
    said: str
    took_s: float = 0.0


class NotPlanted(Exception):
    """The fault never struck, so the run proves nothing."""


def mount_point(stage, scenario):
    return stage.folder / f"mount-{scenario.number}"


def play(stage, scenario):
    with contextlib.ExitStack() as stack:
        files = stage.folder / "files"
        stack.callback(shutil.rmtree, files / str(scenario.number), ignore_errors=True)
        if scenario.storage == "s3":
            rig = remote_proxy(stage.server, Behaviour())
        else:
            (at := mount_point(stage, scenario)).mkdir()
            rig = slow_filesystem(files, Behaviour(), writable=True, remote=True, at=at)
        playing = _Playing(stage, scenario, stack.enter_context(rig))
        score, said = playing.compare() if scenario.mode == "compared" else playing.judge()
    return Outcome(scenario=scenario, score=score, said=said)


class _Playing:
    def __init__(self, stage, scenario, storage):
        self._stage, self._scenario, self._storage = stage, scenario, storage
        self._fault = planting.planted(scenario, stage.slow_host_pid)
        self._results = stage.results / f"{scenario.number:03}"
        self._options = {"hosts": ",".join(loads.HOSTS), "results_dir": self._results, **_SHARED}
        self._root = storage.addresses[0]
        if scenario.storage == "s3":
            self._options["env"] = stage.server.env | {"AWS_ENDPOINT_URL": self._root}
            self._root = f"s3://{BUCKET}"
        self._calls = 0
        # A suite that dropped its bad run would be left with a good first one.
        self._spell_in_run = 2 if scenario.mode == "suite" else 1

    def judge(self):
        scenario, right = self._scenario, expected(self._scenario)
        function, settings = self._job()
        result, error, planted_at = self._call(function, settings, self._fault)
        is_late = error and "--time-budget" in error.message and scenario.fault != "outage"
        if scenario.mode == "suite" and (is_late or not planted_at):  # It needs more time.
            result, error, planted_at = self._call(*self._job(stretch=2), self._fault)
        if scenario.mode == "suite" and not (planted_at or error):  # One run left it no doubt.
            self._spell_in_run = 1
            result, error, planted_at = self._call(*self._job(stretch=2), self._fault)
        said = said_by(result, error).since(planted_at or 0)
        damaged = self._require_planted(planted_at, said)
        if scenario.fault == "healthy":
            score = scoring.of_healthy(right, said)
        else:
            score = scoring.of_fault(right, said, damaged)
        if not said.settings or error or scenario.mode != "alone":
            return score, str(said)
        advised = jobs.advised(jobs.unprobed(scenario, self._job()[1]), said.settings)
        after, error, _ = self._call(function, advised, self._fault)
        if error:
            return replace(score, advice_helped=False), f"{said}; {said.settings}: {error.message}"
        old, new = figures_of(result), figures_of(after)
        gains = " and ".join(f"{b / a:.2f}x" for a, b in zip(old, new, strict=True))
        score = replace(score, advice_helped=scoring.has_improved(old, new))
        return score, f"{said}; {said.settings} gave {gains}"

    def compare(self):
        scenario = self._scenario
        a, error, _ = self._call(*self._job(), planting.better_side(scenario))
        b, b_error, planted_at = self._call(*self._job(), self._fault)
        self._require_planted(planted_at, b_error)
        if scenario.fault == "healthy" and (error or b_error):
            return Score(accused=True), f"an error: {(error or b_error).message!r}"
        if error or b is None:
            raise error or b_error
        there, back = compared(a, b), None if b_error else compared(b, a)
        score = scoring.of_twins if scenario.fault == "healthy" else scoring.of_unequals
        return score(there, back), f"{there}; swapped: {back}"

    def _job(self, stretch=1):
        """The function and its keywords, with a new folder for whatever it writes."""
        scenario, inputs, kind = self._scenario, self._stage.folder, self._scenario.kind
        self._calls += 1
        place = f"{self._root}/{scenario.number}/{self._calls}"
        if scenario.mode == "suite":
            file = inputs / f"suite-{scenario.number}.yaml"
            settings = jobs.suite_of(scenario, inputs, file, stretch)
            return raydlio.suite, settings | {"data_dir": place}
        function, settings = jobs.FUNCTIONS[kind], jobs.settings_of(scenario, inputs)
        if scenario.mode == "search":
            function, settings = jobs.search_of(scenario, inputs)
        elif scenario.mode == "compared":
            settings = jobs.unprobed(scenario, settings)
        if kind in ("training", "model-load") and scenario.fault != "lost_writes":
            place = f"{self._root}/{kind}"
        return function, {**settings, jobs.PLACES[kind]: place}

    def _call(self, function, settings, behaviour):
        """Returns the result, the error, and when the fault was planted."""
        scenario, planter = self._scenario, None
        try:
            if scenario.fault == "lost_writes" and scenario.kind in ("training", "model-load"):
                function, settings = self._with_lost_input(settings, behaviour)
                return function(**settings, **self._options, progress=False), None, None
            planter = Planter(self._storage, behaviour, self._spell_in_run)
            return function(**settings, **self._options, progress=planter), None, planter.planted_at
        except raydlio.RaydlioError as error:
            planted_at = planter and planter.planted_at
            return getattr(error, "result", None), error, planted_at

    def _with_lost_input(self, settings, behaviour):
        """These two kinds only read, so it is the generation of their input that is lost."""
        self._storage.behave(Behaviour(damage=behaviour.damage))
        if self._scenario.kind == "model-load":
            return raydlio.model_load, settings | jobs.MODEL
        params = {**settings["params"], "dataset.num_files_train": _LOST_FILES}
        data = {"config": settings["config"], "data_dir": settings["data_dir"], "params": params}
        env = self._options.get("env", {})
        raydlio.datagen(**data, num_processes=1, env=env, progress=False, **_SHARED)
        return raydlio.run, settings | data

    def _require_planted(self, planted_at, said):
        """Returns the damaged files."""
        harm, fault = self._storage.harm(), self._scenario.fault
        struck = harm.failed_requests if fault == "errors" else planted_at
        if not (harm.damaged if fault in DAMAGE else struck):
            raise NotPlanted(f"raydlio said {said}")
        return harm.damaged
