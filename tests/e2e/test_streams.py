"""Every verb as a real process, with its output on a terminal, a pipe and a file.

One verb takes all nine pairs, with and without --json. Each of the others takes `--json > FILE`.
raydlio's own quick verbs take a second run with the other kinds, and so does a refusal by each
family of verbs that start ranks. All further runs are marked slow.
"""

import itertools
import json
import re
import shlex
import shutil
from dataclasses import dataclass

import pytest

from raydlio.cli.main import build_parser
from raydlio.compat.mlpstorage.command import VERBS as MLPSTORAGE_VERBS
from raydlio.compat.mlpstorage.verbs import LACKING
from tests.support.results import stored
from tests.support.streams import KINDS, run_on
from tests.support.workloads import save, tiny, write_dataset

WORKLOAD = tiny(dataset={"num_files_train": 6}, reader={"evict": False}, metric={"au": 0})
DATA = "--config w.yaml --data-dir data"
SMALL = (
    "dataset.num_files_train=14 dataset.record_length_bytes=4KiB "
    "dataset.record_length_bytes_stdev=0 train.computation_time=0.002 train.epochs=1"
)
UNET = f"-g h100 -cm 1 -rd r -p {SMALL}"
SAVES = "-np 1 -cf ck -ncw 1 -rd r -p checkpoint.scale=1e-5 checkpoint.time_between_checkpoints=0"
CACHE = "--model llama3.1-8b --cache-dir cache -na 1 --scale 0.001 --capacity 64MiB"
JOB = "kind: training, config: w.yaml, num_accelerators: 1, probe: false"
FILES = {
    "mix.yaml": f"jobs: [{{name: a, data_dir: data, {JOB}}}, {{name: b, data_dir: data, {JOB}}}]",
    "suite.yaml": f"jobs: [{{{JOB}}}]",
}


@dataclass(frozen=True)
class Case:
    line: str
    says: str
    """A part of its text."""
    key: str
    """One of its document's."""
    status: int = 0


QUICK = [
    Case("presets", "resnet50", "presets"),
    Case("version", "raydlio", "version"),
    Case("completion bash", "_shtab_raydlio", "script"),
    Case(f"plan {DATA} -na 1", "Steps", "steps_per_epoch"),
    Case("clean data", "data", "data_dir"),
    Case("report saved", "report.html", "html_path"),
    Case("compare saved saved", "AU", "figures"),
    Case("size saved -na 64", "such system", "systems"),
    Case("cluster status", "No cluster", "status", 1),
    Case(f"training datasize -m unet3d -ma 1 {UNET}", "files", "num_files_train"),
    Case(f"training configview -m unet3d -na 1 {UNET}", "workload:", "workload"),
    Case("checkpointing datasize -m llama3-8b -np 8 -cm 1", "GiB", "ranks"),
    Case(f"checkpointing configview -m llama3-8b {SAVES}", "workload:", "workload"),
    Case(f"closed training unet3d datasize -ma 1 {UNET}", "files", "num_files_train"),
    Case(f"whatif training unet3d configview file -na 1 {UNET}", "workload:", "workload"),
    Case("reports reportgen -rd saved", "categories", "runs"),
    Case("init Acme new", "Acme", "orgname"),
    Case("fetch job --address http://127.0.0.1:9", "no Ray dashboard", "error", 1),
    Case("validate saved", "error:", "error", 2),
    *(Case(name, "raydlio has no", "error", 2) for name in LACKING),
]
WITH_RANKS = [
    Case(f"demo -na 1 -dd new -p {SMALL}", "completed", "train"),
    Case("datagen --config w.yaml --data-dir new -np 1", "6 files", "data_dir"),
    Case(f"run {DATA} -na 1 --no-probe", "completed", "train"),
    Case(f"verify {DATA} -np 1", "all whole", "problems"),
    Case("inspect data", "npz", "workload"),
    Case(
        f"find-max {DATA} --max-accelerators 1 --trial-seconds 0.02 --no-probe",
        "completed",
        "trials",
    ),
    Case(f"checkpoint -m llama3-8b --no-probe {SAVES}", "completed", "checkpoint"),
    Case(f"kvcache {CACHE} --duration 0.2 --rate 10", "completed", "plan"),
    Case("model-load --model-dir m -m llama3-8b --scale 1e-4 --no-probe", "completed", "plan"),
    Case("io -dd new -np 1 --duration 0.05 --depth 1 --file-size 4MiB", "completed", "io"),
    Case("mix mix.yaml", "completed", "jobs"),
    Case("suite --file suite.yaml -dd new --time-budget 10s", "completed", "parts"),
    Case("doctor --hosts h1", "h1", "hosts"),
    Case("mpirun -n 1 -- echo hello", "hello", "ranks"),
    Case("mpiexec -n 1 -- echo hello", "hello", "ranks"),
    Case("exec -n 1 -- echo hello", "hello", "ranks"),
    Case(f"training datagen -m unet3d -np 1 -dd new {UNET}", "14 files", "data_dir"),
    Case(f"training run -m unet3d -na 1 -dd null:// {UNET}", "[METRIC]", "train"),
    Case(f"checkpointing run -m llama3-8b {SAVES}", "[METRIC]", "checkpoint"),
    Case(
        "open kvcache run --cache-dir cache -rd r --num-users 1 --duration 0.05 --trials 1 "
        "--inter-option-delay 0 --cpu-mem-gb 0 --generation-mode none --loops 2",
        "completed",
        "runs",
    ),
    Case(
        "dlio workload=unet3d_h100 ++workload.dataset.data_folder=null:// -na 1 "
        + " ".join(f"++workload.{each}" for each in SMALL.split()),
        "[METRIC]",
        "train",
    ),
]
OWN_QUICK_VERBS = 10  # With the first of mlpstorage's, which all print in one way.
CASES = QUICK + WITH_RANKS
EVERY_WAY = list(itertools.product(KINDS, KINDS, (False, True)))
USUAL_WAYS = [
    [("file", "terminal", True), ("terminal", "pipe", False)],
    [("file", "pipe", True), ("pipe", "terminal", False)],
]


def runs():
    for number, case in enumerate(CASES):
        usual = USUAL_WAYS[number % 2] if number else EVERY_WAY
        if case in WITH_RANKS:
            line = re.sub(r" -- |$", r" --stall-timeout 0\g<0>", case.line, count=1)
            refused = Case(line, "--stall-timeout must be above 0", "error", 2)
            is_usual = line.startswith(("run ", "mpirun ", "training run ", "dlio "))
            yield param(refused, usual[1], "-refused", [pytest.mark.slow] * (not is_usual))
        if number >= OWN_QUICK_VERBS:
            usual = usual[:1]
        for way in EVERY_WAY:
            yield param(case, way, marks=[pytest.mark.slow] * (way not in usual))


def param(case, way, suffix="", marks=()):
    verb = "-".join(itertools.takewhile(lambda word: word[0] != "-", case.line.split()[:2]))
    name = f"{verb}-{way[0]}-{way[1]}{'-json' * way[2]}{suffix}"
    return pytest.param(case, *way, id=name, marks=marks)


@pytest.fixture
def run(shared_cluster, tmp_path):
    write_dataset(WORKLOAD, tmp_path / "data")
    save(WORKLOAD, tmp_path / "w.yaml")
    shutil.copytree(stored().results_path, tmp_path / "saved")
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(stdout, stderr, line, as_json=False):
        words = ["--json"] * as_json + shlex.split(line)
        done = run_on(stdout, stderr, words, tmp_path, shared_cluster.env)
        for sign in ("Traceback", "Exception ignored"):
            assert sign not in done.stdout + done.stderr
        return done

    return run


def test_every_verb_has_a_case():
    lines = [case.line.split() for case in CASES]
    assert {words[0] for words in lines} == set(build_parser()._actions[-1].choices)
    for benchmark, verbs in MLPSTORAGE_VERBS.items():
        assert {words[1] for words in lines if words[0] == benchmark} == set(verbs)


@pytest.mark.parametrize(("case", "stdout", "stderr", "as_json"), list(runs()))
def test_a_verb_ends_with_its_document_or_its_message(run, case, stdout, stderr, as_json):
    done = run(stdout, stderr, case.line, as_json)
    assert done.status == case.status, done.stderr
    if as_json:
        assert case.key in done.json
    else:
        text = done.stderr if case.key == "error" else done.stdout
        assert case.says in " ".join(text.split())  # A terminal's lines are wrapped.


@pytest.mark.parametrize(
    "line", ["presets", "presets --json", "--help", "training --help", "completion bash"]
)
def test_a_reader_that_has_gone_ends_the_command_as_sigpipe_would(run, line):
    assert run("abandoned", "pipe", line).status == 141


@pytest.mark.parametrize("line", ["exec -n 1 -- echo hello", f"run {DATA} -na 1 --no-probe"])
def test_a_job_outlives_the_reader_of_both_streams(run, line, tmp_path):
    assert run("abandoned", "abandoned", line).status == 141
    saved = [json.loads(path.read_text()) for path in tmp_path.glob("results/*/result.json")]
    assert [result["status"] for result in saved] == ["completed"] * line.startswith("run")


@pytest.mark.parametrize("stderr", ["abandoned", "full"])
def test_a_lost_log_does_not_cost_the_document(run, stderr):
    done = run("file", stderr, "presets --json")
    assert (done.status, "presets" in done.json) == (0, True)


def test_an_error_keeps_its_status_whichever_stream_is_lost(run):
    done = run("abandoned", "pipe", "plan --json")
    assert (done.status, "no workload is given" in done.stderr) == (2, True)
    done = run("pipe", "abandoned", "plan --json")
    assert (done.status, done.json["error"]["message"]) == (2, "no workload is given")


@pytest.mark.parametrize("line", ["presets", "presets --json"])
def test_a_full_disk_is_named(run, line):
    done = run("full", "pipe", line)
    assert done.status == 1
    assert "cannot write to standard output: No space left on device" in done.stderr
