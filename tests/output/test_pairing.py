"""Comparing several systems: what is paired, and what is said."""

import shutil
from dataclasses import replace

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.output.side_by_side import system_names
from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.results.kinds import view_of
from raydlio.results.summary import Score
from raydlio.studies.repeat import Repeated
from tests.support.results import saved, stored, suite_of, summary, with_figures


def test_suites_are_paired_by_name_and_list_the_settings_that_differ():
    disk = suite_of(
        summary("Saves", [100, 101], settings={"scale": 1, "ranks": 8, "data_dir": "/a"}),
        summary("Only here", [5, 5]),
        label="disk",
    )
    s3 = suite_of(
        summary("Only there", [7, 7]),
        summary("saves", [20, 21], settings={"scale": 0.5, "ranks": 8, "data_dir": "/b"}),
        label="s3",
    )
    found = raydlio.compare(disk, s3, replace(disk, label="twin"))
    assert [pairing.name for pairing in found.workloads] == ["Saves", "Only here", "Only there"]
    assert found.workloads[0].settings == {"scale": (1, 0.5, 1)}
    assert found.workloads[0].standings == (None, "worse", "inconclusive")
    assert found.summary == (
        "No system is clearly ahead of all the others. Against disk, s3 is worse at Saves. "
        "Against disk, twin is inconclusive at Saves, Only here. "
        "The loads differ at Saves (scale), so the cause may not be the storage."
    )


def test_a_lower_bound_is_not_called_worse():
    def search(count, limit):
        part = summary("a", [count] * 2, "max_accelerators", "find-max", limited_by=limit)
        score = replace(part.scores[0], bound="at least" if limit != "storage" else "")
        return suite_of(replace(part, scores=(score,)))

    findings = [
        raydlio.compare(search(8, "dataset"), search(2, limit)).workloads[0].contrasts[0].finding
        for limit in ("storage", "dataset")
    ]
    assert findings == ["worse", "lower_bound"]


def test_runs_of_different_workloads_are_not_paired():
    found = raydlio.compare(stored(), stored("checkpoint"), stored())
    assert [[bool(each) for each in p.summaries] for p in found.workloads] == [
        [True, False, True],
        [False, True, False],
    ]


def test_only_two_runs_or_strict_make_a_regression_exit_3(tmp_path):
    fast, slow = (saved(suite_of(summary("a", [n, n + 1])), tmp_path) for n in (100, 20))
    good, poor = (saved(with_figures(stored(), au_percent=au), tmp_path) for au in (99, 50))
    page = ["--html", tmp_path / "page.html"]
    lines = ([fast, slow], [fast, slow, "--strict"], [slow, fast, "--strict"], [good, poor, *page])
    assert [main(["compare", *map(str, words)]) for words in lines] == [0, 3, 0, 3]
    assert main(["compare", str(fast)]) == 2


def test_a_missing_score_or_an_unfinished_side_does_not_pass():
    saves, loads = summary("a", [9, 9]), summary("b", [9, 9], "load_bytes_per_s")
    whole, less, failed = suite_of(saves, loads), suite_of(saves), suite_of(saves, status="failed")
    pairs = ((whole, less), (less, whole), (failed, less), (less, failed))
    found = [raydlio.compare(*pair) for pair in pairs]
    assert [each.regressed for each in found] == [True, False, True, True]
    assert found[0].notes[-1].startswith("B has no ") and found[0].notes[-1].endswith(" in b.")
    assert found[2].summary.startswith("A did not complete (failed)")


def test_repeated_runs_are_refused_where_single_ones_are():
    def repeated(key, status="completed"):
        like = suite_of(status=status)
        shared = ("status", "error", "results_path", "started_at", "ended_at")
        fields = {name: getattr(like, name) for name in shared}
        return Repeated(**fields, runs=(), place="", summary=summary("", [9, 9], key))

    saves = repeated("save_bytes_per_s")
    with pytest.raises(raydlio.UsageError, match="no baseline"):
        raydlio.compare(repeated("save_bytes_per_s", "failed"), saves)
    with pytest.raises(raydlio.UsageError, match="no figure in common"):
        raydlio.compare(repeated("au_percent"), saves)


def test_a_label_is_not_mistaken_for_anothers_letter():
    assert system_names([view_of(suite_of(label=each)) for each in ("B", None)]) == ["A B", "B"]


def test_a_figure_that_flatters_the_storage_is_not_shown_as_good():
    part = summary("Saves", [9, 9, 9], warnings=(ResultWarning("any", "", flatters=True),))
    verdict = view_of(suite_of(part)).verdict
    assert (verdict.tone, verdict.headline) == (
        "plain",
        "Serves 1 workload, but is flattered in: Saves",
    )


def test_a_result_stands_beside_published_ones_of_its_model(fixtures, tmp_path):
    for run in ("20250701_101010", "20250701_111111"):
        folder = tmp_path / "closed/Acme/results/box/training/unet3d-h100/run" / run
        folder.mkdir(parents=True)
        shutil.copy(
            fixtures / "published/training_unet3d_h100_summary.json", folder / "summary.json"
        )
    shutil.copy(fixtures / "published/checkpoint_llama3_8b_summary.json", tmp_path)
    (tmp_path / "summary.json").write_text("{")
    ours = suite_of(
        summary("a", [3], "max_accelerators", "find-max", settings={"model.name": "unet3d"}),
        summary(
            "b",
            [1e6],
            settings={"model.name": "llama_8b"},
            ranks=8,
            warnings=(ResultWarning("scaled", ""),),
        ),
        label="mine",
    )
    found = raydlio.compare(ours, published=tmp_path)
    assert [
        (e.model, e.system, e.accelerator_type, e.accelerators, e.runs) for e in found.published
    ] == [
        ("llama3-8b", "checkpoint_llama3_8b", None, 8, 1),
        ("llama3-8b", "mine", None, 8, 1),
        ("unet3d", "closed/Acme/box/training/unet3d-h100", "h100", 2, 2),
        ("unet3d", "mine", None, 3, 1),
    ]
    assert found.published[2].figures["au_percent"] == pytest.approx(98.672, abs=1e-3)
    assert "mine (not reviewed; the model was scaled down)" in found.text
    assert "1 published files were left out" in found.notes[-1]


def test_report_lists_a_tree_and_filters_it(tmp_path, capsys):
    for kind, label in (("training", "Disk A"), ("checkpoint", "Disk B"), ("training", "s3")):
        saved(replace(stored(kind), label=label), tmp_path / "r" / label)
    assert len(raydlio.report(tmp_path / "r", label="disk*").results) == 2
    assert len(raydlio.report(tmp_path / "r", label="disk*", kind="Training").results) == 1
    with pytest.raises(raydlio.UsageError, match="Labels: Disk A, Disk B, s3"):
        raydlio.report(tmp_path / "r", label="tape")
    assert main(["report", str(tmp_path / "r")]) == 0
    assert "checkpoint  Disk B  Training stalls" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        ("storage_bandwidth", "Too slow for: KV cache"),
        ("unknown", "Fell short, but the storage was not shown to be the cause: KV cache"),
    ],
)
def test_a_suite_blames_the_storage_only_on_evidence(cause, said):
    part = replace(summary("KV cache", [9]), tone="poor", diagnosis=Diagnosis(cause, (), ""))
    assert view_of(suite_of(part)).verdict.headline == said


def test_a_range_never_reaches_below_zero():
    wide = Score.of("max_accelerators", [2, 4])
    assert wide.low < 0 < wide.range[0] < 2
    assert Score.of("max_accelerators", [20, 21, 22]).text_with_range() == "21 (19.5 to 22.6)"
