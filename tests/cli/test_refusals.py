"""Wrong numbers, and settings of another kind, are refused by name before anything starts."""

import json
import shutil
from dataclasses import fields, replace

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.config.parser import Parser
from raydlio.runner.session import Session
from raydlio.studies.suite.result import Suite
from tests.support.results import STORED, saved

WITH_UNITS = ("SIZE", "SECONDS", "TIME")
SERVED = "-m llama3.1-8b -na 1"
SMALL = "-m unet3d -p dataset.record_length_bytes=20000"
# Seeds and unused flags take any number, and -1 skips a checkpoint's phase.
UNBOUNDED = {"--seed", "--gpu-mem-gb", "--num-checkpoints-write=-1", "--num-checkpoints-read=-1"}


class Started(Exception):
    pass


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    def start(*_):
        raise Started

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Session, "__init__", start)
    return lambda line: (main(line.split()), capsys.readouterr().err)


@pytest.mark.parametrize(
    "line",
    [
        "run -m unet3d -na 1 -dd d",
        "datagen -m unet3d -dd d",
        "checkpoint -m llama3-8b -cf d",
        "find-max -m unet3d -dd d",
        f"find-max {SERVED} --cache-dir d --ttft 1",
        f"kvcache {SERVED} --cache-dir d",
        "model-load --model-dir d -m llama3-8b",
        "io --data-dir d",
        "suite -dd d",
        "open kvcache run --cache-dir d",
    ],
)
def test_every_number_has_a_range(call, monkeypatch, line):
    parsers, parse = [], Parser.parse_known_args

    def noting(parser, *arguments):
        parsers.append(parser)
        return parse(parser, *arguments)

    monkeypatch.setattr(Parser, "parse_known_args", noting)
    with pytest.raises(Started):
        call(line)
    numbers = [
        each
        for each in parsers[-1]._actions
        if each.type not in (None, str.lower) or each.metavar in WITH_UNITS
    ]
    flags = [action.option_strings[0] for action in numbers]
    assert "--stall-timeout" in flags
    for flag in set(flags) - UNBOUNDED:
        for value in ("1e308", "nan", "inf", "-1", "9" * 20):
            if f"{flag}={value}" not in UNBOUNDED:
                assert call(f"{line} {flag}={value}")[0] == 2, f"{flag}={value}"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("plan -m unet3d -na 1 --seed 1", "--seed does not apply to training, only to kvcache"),
        ("plan -dd d --batch-size 1 --step-time 1 --rate 2", "--rate does not apply to training"),
        ("find-max -m unet3d --ttft 1", "--ttft does not apply to a search of training"),
        (f"plan {SERVED} --params nonsense.key=3", "--params does not apply to kvcache"),
        (f"find-max {SERVED} --ttft 1 --max-accelerators 2", "--max-accelerators does not apply"),
        ("plan -m llama9 -na 1 --rate 1", "no model is named 'llama9'"),
        ("run -m unet3d -na 1 --stall-timeout 1e308", "must be at most 1,000,000"),
        ("run -m unet3d -na 1 -p train.computation_time=1e18", "must be at most 1,000,000"),
        ("run -m unet3d -na 1 -p reader.transfer_size=1MiBs", "or a size such as 4MiB"),
        ("run -m unet3d -na 1 -p reader.batch_size=1MiB", "must be a whole number, not"),
        (f"plan {SMALL} -na 1", "record_length_bytes_stdev is 65.2 MiB, over 4 times"),
        (f"datagen {SMALL} -dd d", "record_length_bytes_stdev is 65.2 MiB"),
        (f"run {SMALL} workflow.generate_data=true -na 1", "record_length_bytes_stdev is 65.2 MiB"),
        (f"training datagen {SMALL} -dd d", "record_length_bytes_stdev is 65.2 MiB"),
    ],
)
def test_a_refusal_names_its_cause(call, line, said):
    status, error = call(line)
    assert (status, said in error) == (2, True), error


def test_a_dataset_that_exists_may_have_any_spread(call):
    with pytest.raises(Started):
        call(f"run {SMALL} -na 1 -dd d")


def test_a_suite_without_its_parts_is_called_damaged(call, tmp_path):
    plan = raydlio.plan_suite(data_dir="s3://b/p")
    blank = dict.fromkeys(("runs", "made_folders", "parts", "hosts", "storage"), ())
    old = raydlio.load_result(STORED / "training")
    shared = {f.name: getattr(old, f.name) for f in fields(Suite) if hasattr(old, f.name)}
    texts = dict.fromkeys(("data_dir", "work_dir", "command"), "x")
    suite = Suite(**shared | blank | texts | {"elapsed_s": 1, "peak_bytes": 1, "plan": plan})
    folder = saved(replace(suite, kind="suite"), tmp_path)
    for line in (f"report {folder}", f"compare {folder} {folder}"):
        status, error = call(line)
        assert (status, "result.json is damaged: its fields do not fit" in error) == (2, True)


def test_a_result_that_cannot_be_shown_is_left_out_of_a_folder(call, tmp_path):
    for name in "ab":
        shutil.copytree(STORED / "training", tmp_path / "r" / name)
    path = tmp_path / "r/b/result.json"
    document = json.loads(path.read_text())
    document["train"]["epochs"][0]["duration_s"] = 0
    path.write_text(json.dumps(document))
    status, error = call("report r")
    assert (status, f"Left out: {path} is damaged" in error) == (0, True)
