"""Makes one small result of every kind and study, through the public API and the command alone."""

import contextlib
import io
import json
from pathlib import Path

import raydlio
from raydlio.cli.main import main

HERE = Path(__file__).parent
TRAINING, CHECKPOINT = HERE / "training.yaml", HERE / "checkpoint.yaml"
LOADER = "def batches(rank, world_size, epoch):\n    return range(4)\n"
MIX = """jobs:
  - {name: train, kind: training, config: training.yaml, data_dir: dataset, num_accelerators: 1,
     probe: false}
  - {name: save, kind: checkpoint, config: checkpoint.yaml, checkpoint_folder: mixed,
     num_processes: 1, probe: false}
"""
SUITE = """jobs:
  - {name: save, kind: checkpoint, model: llama3-8b, num_processes: 1, probe: false,
     num_checkpoints_write: 1, params: {checkpoint.scale: 0.00001}}
"""
_DATA = "--config training.yaml --data-dir dataset --no-probe"
_CACHE = "--model tiny-1b --cache-dir cache -na 1 --scale 0.001 --prefill-rate 1000000"
RESULTS = {
    "training": f"run {_DATA} -na 1",
    "loader": "run --loader my_loader.py:batches --step-time 0.02 -na 1",
    "checkpoint": "checkpoint --config checkpoint.yaml -np 1 -cf saved",
    "kvcache": f"kvcache {_CACHE} --rate 20 --duration 0.5",
    "mlperf-kvcache": "open kvcache run --cache-dir cache -np 1 --num-users 2 --duration 1 "
    "--trials 1 --inter-option-delay 0.01 --generation-mode none",
    "model-load": "model-load --model llama3-8b --scale 0.0001 --model-dir model --no-probe",
    # Bars that any machine meets, and limits that end each search in the same way.
    "find-max": f"find-max {_DATA} --max-accelerators 1 --trial-seconds 0.2 -p metric.au=0.0001",
    "find-max-rate": f"find-max {_CACHE} --ttft 60 --trial-seconds 1.5 --max-seconds 0.001",
    "sweep": f"run {_DATA} -na 1 --sweep reader.read_threads=1,2 --trial-seconds 0.2",
    "repeat": "checkpoint --config checkpoint.yaml -np 1 -cf repeated --no-probe --repeat 2",
    "mix": "mix mix.yaml",
    "suite": "suite --data-dir bench --file suite.yaml --space-budget 1GiB",
}
DOCUMENTS = {
    "plan": ("Plan", "plan --config training.yaml -na 1"),
    "plan of checkpoints": ("CheckpointPlan", "plan --config checkpoint.yaml -np 1"),
    "inspect": ("Inspection", "inspect dataset"),
    "suite --what-if": ("SuitePlan", f"{RESULTS['suite']} --what-if"),
    "compare": ("Comparison", "compare results/training results/training"),
}
"""Commands that save no result: the class of what each prints, and its words."""


def command(line):
    """What it prints with `--json`."""
    printed, messages = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(messages):
        status = main([*line.split(), "--json"])
    assert status == 0, f"{line}: {messages.getvalue()}"
    return json.loads(printed.getvalue())


def prepare():
    """Puts what the commands read into the working directory."""
    texts = {"my_loader.py": LOADER, "mix.yaml": MIX, "suite.yaml": SUITE}
    for name, text in (texts | {p.name: p.read_text() for p in (TRAINING, CHECKPOINT)}).items():
        Path(name).write_text(text)
    workload = raydlio.Workload.from_file(TRAINING)
    raydlio.datagen(workload, data_dir="dataset", num_processes=1, progress=False)


def make(name, more=""):
    """The new result's folder, which is below `results/NAME`."""
    return Path(command(f"{RESULTS[name]} {more} --results-dir results/{name}")["results_path"])


def document(folder):
    """The content of a result's own JSON file."""
    [path] = [path for path in (folder / "result.json", folder / "search.json") if path.exists()]
    return json.loads(path.read_text())
