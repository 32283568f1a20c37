"""Default suites of made-up systems, with stored runs as their evidence. No clock runs."""

import shutil
from dataclasses import replace

from raydlio.results.base import Diagnosis, ResultWarning
from raydlio.results.kinds import find_kind
from raydlio.results.summary import Score, Summary
from raydlio.studies.repeat import ListedRun
from raydlio.units import GIB, MIB
from tests.support.results import STORED, saved, stored, suite_of

BANDWIDTH = Diagnosis(
    "storage_bandwidth",
    ("Twice the reads in flight gave 1% more.",),
    "The storage gives no more bytes a second.",
    "Add drives or servers.",
)
OUTAGE = ResultWarning("outage", "In run 2: No data moved for 45.0 s from 10:00:00, on node1.")
CACHED = ResultWarning("page_cache", "80% of the bytes came from memory.", flatters=True)
_MODEL_BYTES = 104.7 * GIB
_STORED_KINDS = ("find-max", "checkpoint")


def parts_at(mib_per_s):
    """Of a storage that reads so fast, and writes half as fast."""
    rate = mib_per_s * MIB

    def score(key, value, **marks):
        return replace(Score.of(key, [0.98 * value, value, 1.02 * value]), **marks)

    def part(name, kind, *scores, warnings=()):
        find_kind(kind)
        shared = {"status": "completed", "answer": name, "tone": "plain", "runs": 3}
        return Summary(
            name=name,
            kind=kind,
            title=kind,
            scores=tuple(score(key, value, **marks) for key, value, marks in scores),
            diagnosis=BANDWIDTH,
            warnings=tuple(ResultWarning(code, "The work was cut to fit.") for code in warnings),
            data_bytes=2 * GIB,
            settings={"record_length_bytes": 146600628, "computation_time": 0.1 + 0.2},
            **shared,
        )

    def training(name, model, needs_mib_per_s):
        fed = mib_per_s / needs_mib_per_s
        answer = ("max_accelerators", fed, {"subject": f"{model} on H100"})
        return part(
            name, "find-max", answer, ("peak_read_bytes_per_s", rate, {}), warnings=["shrunk"]
        )

    model = {"subject": "llama3-8b, 104.7 GiB", "projected": True}
    replicas = {"subject": "2 replicas of llama3-8b", "projected": True}
    cache = {"subject": "llama3.1-8b, first token within 2.0 s"}
    served = mib_per_s / 250 if mib_per_s >= 1000 else 0.0
    cache |= {} if served else {"note": "recomputing is quicker"}
    return [
        part(
            "Raw speed",
            "io",
            ("io_read_bytes_per_s", rate, {}),
            ("io_write_bytes_per_s", rate / 2, {}),
            ("io_randread_operations_per_s", 40 * mib_per_s, {}),
        ),
        training("Large files", "unet3d", 2700),
        training("Medium files", "cosmoflow", 540),
        training("Packed records", "resnet50", 176),
        part(
            "Checkpoints",
            "checkpoint",
            ("checkpoint_stall_s", 2 * _MODEL_BYTES / rate, model),
            ("checkpoint_restart_s", _MODEL_BYTES / rate, model),
            ("save_bytes_per_s", rate / 2, {}),
            warnings=["scaled"],
        ),
        part(
            "Model loading",
            "model-load",
            ("ready_s", 30 * GIB / rate, replicas),
            warnings=["scaled"],
        ),
        part("KV cache", "find-max-rate", ("max_requests_per_s", served, cache)),
    ]


def system(folder, label, mib_per_s, *, hosts=1, failed=None, warnings=None, meta=None):
    """Saves a suite. `failed` names a part, and `warnings` has one more for some parts."""
    parts = parts_at(mib_per_s)
    for number, part in enumerate(parts):
        if more := (warnings or {}).get(part.name):
            parts[number] = replace(part, warnings=(*part.warnings, more))
        if part.name == failed:
            cause = "No space left on device"
            parts[number] = Summary(
                name=failed, kind=part.kind, title="", status="failed", answer=cause
            )
    suite = suite_of(*parts, label=label, meta=meta, status="failed" if failed else "completed")
    facts = stored().hosts[0]
    suite = replace(suite, hosts=tuple(replace(facts, name=f"node{n}") for n in range(hosts)))
    runs = [
        ListedRun(
            name=part.name,
            kind=part.kind,
            status="completed",
            results_path=f"{suite.results_path}/part{number}",
        )
        for number, part in enumerate(parts)
        if part.kind in _STORED_KINDS and part.name != failed
    ]
    path = saved(replace(suite, runs=tuple(runs)), folder, "suite")
    for run in runs:
        shutil.copytree(STORED / run.kind, path / run.results_path.rpartition("/")[2])
    return path
