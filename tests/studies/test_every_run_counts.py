"""Bounds stay bounds, and no bad run of a study is hidden by the others."""

import csv
import json
import shutil
import time
from dataclasses import replace
from unittest.mock import patch

import pytest

import raydlio
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.output.plain_words import limit_of
from raydlio.output.scorecard import scorecard_of_one
from raydlio.output.spreadsheet import csv_text
from raydlio.output.terminal import summary as terminal_text
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.results.incidents import Outage
from raydlio.results.kinds import view_of
from raydlio.results.summary import Score, summarize
from raydlio.results.view import Verdict
from raydlio.runner.fitting import Room, Speed
from raydlio.studies.repeat import Repeated
from raydlio.studies.runner import StudyRunner
from raydlio.studies.suite import turns
from raydlio.studies.suite.plan import plan_parts, read_suite
from raydlio.studies.suite.settings import SuiteSettings
from tests.support import jobs
from tests.support.results import STORED, saved, stored, suite_of, summary

OUTAGE = Outage(start_s=5, duration_s=45, at="2026-01-01T10:00:00+00:00", hosts=("a",), requests=2)


def search(most, limit, *trials, confirmed=True):
    like = stored("find-max")
    made = tuple(replace(like.trials[0], accelerators=n, passed=passed) for n, passed in trials)
    fields = {"max_accelerators": most, "limited_by": limit, "confirmed": confirmed}
    return replace(like, trials=made, summary="No trial held 90%; no time.", warnings=(), **fields)


def part(*results, name="Part"):
    return summarize(list(map(view_of, results)), name)


def repeated(*results):
    fields = {n: getattr(results[0], n) for n in ("status", "error", "results_path", "started_at")}
    return Repeated(**fields, ended_at="", runs=(), place="", summary=part(*results, name=""))


@pytest.mark.parametrize(
    ("result", "text", "number"),
    [
        (search(0, "time", (2, False)), "fewer than 2", ""),
        (search(3, "dataset", (3, True)), "at least 3", "3"),
        (search(3, "storage", (3, True), (4, False), confirmed=False), "3, not confirmed", "3"),
    ],
)
def test_a_bound_stays_a_bound_everywhere(result, text, number):
    exact = search(8, "storage", (8, True), (9, False))
    (row,) = csv.DictReader(csv_text([view_of(result)]).splitlines())
    assert (row["max_accelerators"], row["max_accelerators_bound"]) == (number, text)
    assert text in raydlio.compare(exact, result).text
    assert text in csv_text([view_of(suite_of(part(result)))])
    assert scorecard_of_one([part(result)], None).rows[0].cells[0].text == text
    assert text.removeprefix("3") in view_of(repeated(result, result)).verdict.headline


def test_a_bound_is_judged_only_on_its_known_side():
    three, eight = (search(n, "storage", (n, True)) for n in (3, 8))
    at_least, fewer = search(3, "dataset", (3, True)), search(0, "time", (2, False))
    fewer = replace(fewer, diagnosis=Diagnosis("storage_bandwidth", ()))
    pairs = ((eight, at_least), (at_least, three), (eight, fewer))
    found = [raydlio.compare(*pair).workloads[0].contrasts[0].finding for pair in pairs]
    assert found == ["lower_bound", "lower_bound", "worse"]


def test_no_trial_held_never_stands_above_one_that_passed():
    text = terminal_text(search(0, "time", (2, True), (2, False)))
    assert "No trial held" not in text and "fell short in a longer one" in text
    assert "BUSY" in text and "sustained" not in text.lower()


def test_the_csv_has_the_true_rate_first():
    head = next(csv.reader(csv_text([view_of(stored())]).splitlines()))
    assert next(key for key in head if key.endswith("_per_s")) == "read_bytes_per_s"
    assert "busy_percent" in head


def test_an_interval_of_a_percentage_ends_at_100():
    score = Score.of("au_percent", [99.9, 97.0])
    assert (score.high, score.range[1], score.text()) == (100, 100, "98.45%")


def test_the_worst_run_speaks_where_any_fell_short():
    good = stored("checkpoint")
    views = [view_of(good)] * 3
    views[1] = replace(views[1], verdict=Verdict("poor", "Slow"), answer="Slow")
    verdict = view_of(replace(repeated(good), summary=summarize(views))).verdict
    assert verdict.tone == "poor"
    assert verdict.headline.startswith("1 of 3 runs fell short; the worst: Slow.")
    assert "Part (1 of 3 runs fell short)" in view_of(suite_of(summarize(views, "Part"))).answer


def test_an_outage_in_any_run_is_said_first():
    sound = stored("checkpoint")
    runs = sound, replace(sound, outages=(OUTAGE,)), sound
    assert view_of(repeated(*runs)).verdict.headline.startswith("In run 2: No data moved for 45")
    verdict = view_of(suite_of(summary("Saves", [9]), part(*runs))).verdict
    assert (verdict.tone, verdict.headline[:19]) == ("poor", "Part had an outage.")
    paused = replace(sound, outages=(replace(OUTAGE, clients_paused=True),))
    assert not part(paused).short_runs


def test_a_card_names_every_limit():
    both = Diagnosis("client_cpu", (), also=("storage_bandwidth",))
    limit = limit_of(summary("a", [9], diagnosis=both))
    assert limit == "The clients' CPUs; also the storage's bandwidth"


def test_an_older_result_learns_what_flatters_and_what_is_a_bound(tmp_path):
    warnings = (ResultWarning("page_cache", ""), ResultWarning("short_run", ""))
    old = summary("a", [3], "max_accelerators", "find-max", warnings=warnings, limited_by="time")
    run = shutil.copytree(STORED / "training", tmp_path / "training")
    for folder in (saved(suite_of(old), tmp_path), run):
        document = json.loads((folder / "result.json").read_text())
        for record in document.get("parts", [document]):
            record["warnings"] = [{"code": each.code, "message": ""} for each in warnings]
            for score in record.get("scores", ()):
                del score["bound"]
        (folder / "result.json").write_text(json.dumps(document))
        result = raydlio.load_result(folder)
        record = result.parts[0] if result.kind == "suite" else result
        assert [each.flatters for each in record.warnings] == [True, False]
        assert result.kind != "suite" or record.scores[0].text() == "at least 3"


def test_the_storages_speed_does_not_change_a_caches_requests(tmp_path):
    (file := tmp_path / "suite.yaml").write_text("jobs: [{kind: kvcache, model: llama3.1-8b}]")
    _, (cache,) = plan_parts(read_suite(file), SuiteSettings(data_dir="/d", time_budget=60), 2**36)
    planned = cache.settings
    cache.fit(Room(60, 2**36, Speed(1e9, 1e9)))
    assert cache.settings.as_keywords() == planned.as_keywords()


def test_a_part_whose_second_run_hangs_has_failed(tmp_path):
    job = "{name: save, kind: checkpoint, model: llama3-8b, num_processes: 1, probe: false}"
    (file := tmp_path / "suite.yaml").write_text(f"jobs: [{job}]")
    measure, runs = Checkpointing.measure, []

    def hanging(job, ranks, *more):
        runs.append(job)
        while len(runs) > 1:
            time.sleep(0.05)
            if given[-1].is_set():
                raise KeyboardInterrupt
        return measure(job, ranks, *more)

    given, run = [], StudyRunner.run

    def watched(runner, step):
        given.append(runner.attached(step.work.settings, "").cancel)
        return run(runner, step)

    with (
        jobs.without_ray(),
        patch.object(turns, "MOST_RUNS", 3),
        patch.object(StudyRunner, "run", watched),
        patch.object(Checkpointing, "measure", hanging),
        pytest.raises(raydlio.RunError, match="save did not complete: Run 2 hung") as failed,
    ):
        folders = {"data_dir": tmp_path / "data", "results_dir": tmp_path / "results"}
        raydlio.suite(file=file, time_budget=10, space_budget="16MiB", **folders)
    result = failed.value.result
    assert (result.parts[0].status, len(result.runs)) == ("failed", 2)
    assert view_of(result).verdict.headline.startswith("save failed.")
