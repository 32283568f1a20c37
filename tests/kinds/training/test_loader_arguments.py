"""A loader's keywords: how they are read, checked and shown."""

import shlex
from pathlib import Path

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.config.yamltext import parse_yaml
from raydlio.kinds.training.user_loader import advice
from raydlio.kinds.training.user_loader.arguments import flag_of, read_arguments, secrets_in, shown
from raydlio.kinds.training.user_loader.sources import find_sources, written_signature

LOADER = """
def batches(rank, world_size, epoch, num_workers=2, *, split="train", token=None): ...
def needy(rank, world_size, epoch, /, folder): ...
def lenient(rank, world_size, epoch, **keywords): ...
def short(rank): ...
@decorated
def wrapped(rank): ...
def replaced(rank): ...
replaced = decorated(replaced)
"""
RUN = "--loader mine.py:batches --step-time 1"


@pytest.fixture(autouse=True)
def loader_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LOADER)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("8", 8), ("-1", -1), ("0.5", 0.5), ("1e-3", 0.001), ("True", True), ("false", False)],
        *[("none", None), ("spawn", "spawn"), ("007", "007"), ("nan", "nan"), ("'8'", "8")],
        *[("", ""), ("a=b c", "a=b c"), ("[x,2]", ["x", 2]), ('{"a": 1}', {"a": 1})],
        ("{000..009}.tar", "{000..009}.tar"),
    ],
)
def test_text_gets_its_type_and_is_printed_so_that_it_gets_it_again(text, value):
    assert repr(read_arguments([f"my-name={text}"])) == repr({"my_name": value})
    assert repr(read_arguments(shlex.split(flag_of("a", value))[1:])) == repr({"a": value})


def test_a_file_is_typed_and_a_scripts_values_stay():
    assert read_arguments(parse_yaml("{a: 8, b: [1, x], c: ~}", "")) == {
        "a": 8,
        "b": [1, "x"],
        "c": None,
    }
    assert read_arguments({"a": "8"}) == {"a": "8"}


def test_only_what_looks_like_a_secret_is_masked():
    harmless = {"max_tokens": 10**9, "key": "jpg", "tokenizer": "bert-base-uncased", "auth": False}
    secret = {
        "hf_token": "hf_abcdefgh",
        "password": 123,
        "url": "https://me:hunter2@host/x",
        "options": {"secret": "sesame", "region": "eu"},
    }
    assert shown(harmless | secret | {"folder": Path("/d"), "transform": object()}) == harmless | {
        "hf_token": "***",
        "password": "***",
        "url": "https://***@host/x",
        "options": {"secret": "***", "region": "eu"},
        "folder": "/d",
        "transform": "<object>",
    }
    assert {"hf_abcdefgh", "hunter2", "sesame"} <= secrets_in(secret) and not secrets_in(harmless)


def test_long_lists_are_shown_short_and_still_differ():
    first, second = (shown({"files": list(range(n, n + 999))})["files"] for n in (0, 1))
    assert first.startswith("<999 values") and first != second


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (f"run {RUN} -na 1 --loader-arg workers=8", "It takes: num_workers, split, token."),
        (f"run {RUN} -na 1 --sweep loader.workers=1,2", "takes no argument workers"),
        (f"find-max {RUN} --loader-arg workers=8", "takes no argument workers"),
        (f"run {RUN} -na 1 --loader-arg 8", "number 1 is not NAME=VALUE"),
        (f"run {RUN} -na 1 --loader mine.py:needy", "Add --loader-arg folder=VALUE"),
        (f"run {RUN} -na 1 --loader mine.py:lenient --loader-arg rank=1", "no argument rank"),
        (f"run {RUN} -na 1 --loader mine.py:short", "function(rank, world_size, epoch)"),
        (f"run {RUN} -na 1 --sweep reader.read_threads=1,2", "no effect on your own loader"),
        (f"run {RUN} -na 1 --sweep batch_size=1,2", "loader.batch_size=A,B"),
        (f"run {RUN} -na 1 --sweep loader_args=a=1,a=2", "Sweep each by its name"),
        ("find-max --loader mine.py:batches", "--step-time"),
        ("run -m unet3d -na 1 --loader-arg a=1", "and no loader"),
        ("run -m unet3d -na 1 --sweep loader.a=1,2", "needs a loader"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(words, said, capsys):
    assert main(words.split()) == 2
    assert said in capsys.readouterr().err
    assert not Path("results").exists()


def test_a_function_that_the_file_does_not_show_is_left_to_the_ranks():
    for name in ("wrapped", "replaced"):
        assert written_signature(find_sources(f"mine.py:{name}")) is None


def test_the_batch_size_that_a_loader_is_given_counts_its_samples():
    given = {"step_time": 1, "num_accelerators": 1, "loader_args": {"batch_size": 16}}
    assert raydlio.plan(loader="mine.py:lenient", batch_size=4, **given).batch_size == 16


@pytest.mark.parametrize(
    "words",
    [
        f"run {RUN} -na 1 --loader-arg token=sesame-sesame",
        f"run {RUN} -na 1 --sweep loader.token=sesame-sesame,sesame-two",
        "mix mix.yaml",
    ],
)
def test_no_plan_shows_a_secret(words, capsys):
    job = "kind: training, loader: 'mine.py:batches', step_time: 1, num_accelerators: 1"
    job += ", loader_args: {token: sesame-sesame}"
    Path("mix.yaml").write_text(f"jobs: [{{name: a, {job}}}, {{name: b, {job}}}]")
    for form in ([], ["--json"]):
        assert main([*words.split(), "--what-if", *form]) == 0
    assert "sesame" not in "".join(capsys.readouterr())


def test_advice_names_the_loaders_own_argument():
    waiting = advice.for_waiting({"batch_size": 8, "num_workers": 2}, 2, 0.4)
    assert "--loader-arg num_workers=6," in waiting.text
    assert waiting.settings == {"loader_args": {"num_workers": 6}}
    assert advice.for_waiting({"workers": 0}, 0, 0.25).settings == {"loader_args": {"workers": 4}}
    assert "--loader-arg" not in advice.for_waiting({"batch_size": 8}, 2, 0.4).text


def test_more_workers_are_advised_only_where_there_are_cores_for_them():
    roomy, crowded = (advice.for_cpu({"num_workers": 2}, 2, 4.0, cores) for cores in (8, 2))
    assert roomy.settings == {"loader_args": {"num_workers": 5}}
    assert not crowded.settings and "5 free cores" in crowded.text
