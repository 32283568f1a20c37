"""A command, a script and a job file accept and refuse the same values, for every setting."""

import importlib.util
import json
from pathlib import Path

import pytest

import raydlio
from raydlio.cli.benchmarks import KindFlag, RunFlags
from raydlio.cli.main import main
from raydlio.config.settings import option
from raydlio.results.base import to_plain
from raydlio.runner.benchmark import RESERVED, benchmarks, find_benchmark
from raydlio.runner.settings import RunSettings
from raydlio.studies.job_file import read_jobs
from raydlio.studies.mix.run import MixKeys
from raydlio.studies.suite.settings import SuiteKeys

ROOT = Path(__file__).parents[2]
LEAST = {
    "training": {"model": "unet3d", "num_accelerators": 1, "data_dir": "d"},
    "checkpoint": {"model": "llama3-8b"},
    "kvcache": {"model": "tiny-1b", "num_accelerators": 1, "cache_dir": "d", "duration": 1},
    "io": {"data_dir": "d"},
    "model-load": {"model": "llama3-8b", "model_dir": "d"},
}
VALUES = ["2", "0", "-1", "0.5", "1e308", "nan", "9" * 20, "2m", "1GiB", "VLLM", "many", "1,5"]
NUMBERS_AND_CHOICES = [
    (kind.name, name)
    for kind in benchmarks()
    for name, each in kind.settings.options().items()
    if each.scalar not in (None, bool) and (kind.is_default or each.group != "cluster")
]


def outcome(plan):
    try:
        return to_plain(plan())
    except raydlio.UsageError:
        return "refused"


@pytest.mark.parametrize(("kind", "name"), NUMBERS_AND_CHOICES)
def test_every_route_gives_the_same_plan_or_refuses(kind, name, tmp_path, capsys):
    benchmark, outcomes = find_benchmark(kind), []

    def by_command():
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in given.items()]
        status = main([benchmark.command, *flags, "--what-if", "--json"])
        document = json.loads(capsys.readouterr().out)
        return "refused" if status == 2 else document

    def by_file():
        keys = ", ".join(f"{key}: '{value}'" for key, value in given.items())
        (file := tmp_path / "mix.yaml").write_text(f"jobs: [{{kind: {kind}, {keys}}}]")
        (job,) = read_jobs(file, "mix file", MixKeys)
        return benchmark.planned(job.settings(RunSettings())).plan

    for value in VALUES:
        given = LEAST[kind] | {name: value}
        outcomes.append(outcome(lambda: raydlio.plan(kind=kind, **given)))  # noqa: B023
        assert by_command() == outcome(by_file) == outcomes[-1], value
    assert {outcomes[VALUES.index(value)] for value in ("1e308", "nan", "many", "1,5")} == {
        "refused"
    }


def test_times_and_sizes_take_units():
    kind = find_benchmark("training")
    settings = kind.settings(stall_timeout="2m", step_time="250ms", client_host_memory_in_gb="1TiB")
    assert (settings.stall_timeout, settings.step_time) == (120, 0.25)
    assert settings.client_host_memory_in_gb == 1024


def test_none_stands_for_the_default():
    assert RunSettings(stall_timeout=None, bind_to=None).as_keywords()["stall_timeout"] == 60


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"workload": "unet3d"}, "workload must be of type Workload, not 'unet3d'"),
        ({"model": "unet3d", "data_dir": ["a", "b"]}, "--data-dir must be text, not a list"),
        ({"model": "unet3d", "params": b"x"}, "--params must be text, not b'x'"),
        ({"model": "unet3d", "probe": "perhaps"}, "--no-probe must be true or false"),
        ({"model": "unet3d", "num_accelerators": True}, "must be a whole number, not True"),
        ({"model": "unet3d", "config": "a.yaml"}, "both --model and --config"),
    ],
)
def test_a_value_of_the_wrong_type_is_named(keywords, said):
    with pytest.raises(raydlio.UsageError, match=said):
        raydlio.run(**keywords)


@pytest.mark.parametrize(
    "call",
    [
        lambda: raydlio.sweep(None, ["seed=1,2"], model="tiny-1b"),
        lambda: raydlio.repeat(2, "run"),
        lambda: raydlio.start(job="kvcache"),
        lambda: raydlio.load_result(None),
        lambda: raydlio.load_result(ROOT / "tests/released/v0.2.0/results/suite", expect="suite"),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(call):
    with pytest.raises(raydlio.UsageError):
        call()


def test_no_kind_may_use_the_name_of_a_commands_flag_or_a_jobs_key():
    general = {*RunFlags.options(), *KindFlag.options(), *MixKeys.options(), *SuiteKeys.options()}
    assert {*general, "json", "help"} - {"trial_seconds"} == RESERVED  # A search has that too.


def test_a_setting_cannot_hide_a_method():
    with pytest.raises(TypeError, match="ranks would hide a method"):

        class Mine(RunSettings):
            ranks: int = option("ranks")


def test_settings_show_no_secret_when_printed():
    assert "hunter2" not in repr(RunSettings(env=["TOKEN=hunter2"]))


def test_the_reference_and_the_typed_keywords_follow_from_the_settings():
    spec = importlib.util.spec_from_file_location("generate", ROOT / "scripts/generate.py")
    spec.loader.exec_module(generate := importlib.util.module_from_spec(spec))
    stale = [
        path for path, text in generate.generated().items() if (ROOT / path).read_text() != text
    ]
    assert stale == [], "run scripts/generate.py"
