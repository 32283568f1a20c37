"""Each scenario's call of raydlio: the function, and its keywords."""

import json
from pathlib import Path

import yaml

import raydlio
from benchmarks.verdicts import loads, planting
from benchmarks.verdicts.expected import HEALTHY_MOST, READY_WITHIN_S
from benchmarks.verdicts.scenarios import STEADY

FUNCTIONS = {
    "training": raydlio.run,
    "checkpoint": raydlio.checkpoint,
    "model-load": raydlio.model_load,
    "kvcache": raydlio.kvcache,
}
PLACES = {
    "training": "data_dir",
    "checkpoint": "checkpoint_folder",
    "model-load": "model_dir",
    "kvcache": "cache_dir",
}
MODEL = {"model": "llama3-8b", "scale": loads.MODEL_SCALE}
_RANKS = len(loads.HOSTS)
_TRAINING = {
    "model": {"name": "planted"},
    "dataset": {
        "format": "npz",
        "num_files_train": loads.FILES,
        "record_length_bytes": loads.FILE_BYTES,
    },
    "reader": {"batch_size": 1, "read_threads": loads.READERS, "file_shuffle": "seed"},
    "train": {"epochs": 1, "computation_time": loads.STEP_S},
    "metric": {"au": 0.9},
}
_AS_DEEP_ON_S3 = {"storage.storage_options.prefetch_window": 1}
_CHECKPOINT = {  # 8 MB a checkpoint, in four files.
    "model": {
        "name": "planted",
        "type": "transformer",
        "num_layers": 2,
        "parallelism": {"zero_stage": 3},
        "transformer": {"vocab_size": 600, "hidden_size": 150, "ffn_hidden_size": 310},
    },
    "workflow": {"train": False, "checkpoint": True},
    "checkpoint": {"fsync": True, "time_between_checkpoints": 0},
    "reader": {"read_threads": 2, "transfer_size": 256 << 10},
}
_SUITE_S = {"healthy": 13, "wrong_bytes": 25}
"""A suite repeats its part until the time is up, or a run fails."""
_SECOND_TURN_AFTER = 7
"""Requests. By then a first turn's chunks are long written."""


def write_inputs(folder):
    """The workloads, and a trace in which every second request reads what an earlier one wrote."""
    Path(folder, "training.yaml").write_text(yaml.safe_dump(_TRAINING))
    Path(folder, "checkpoint.yaml").write_text(yaml.safe_dump(_CHECKPOINT))
    with Path(folder, "trace.jsonl").open("w") as file:
        for number in range(60 * loads.REQUESTS_PER_S):
            is_second = number % 2 and number >= _SECOND_TURN_AFTER
            blocks = [0, *[number - _SECOND_TURN_AFTER + 1] * is_second, number + 1]
            at_ms = round(1000 * number / loads.REQUESTS_PER_S)
            row = {"timestamp": at_ms, "input_length": 512 * len(blocks), "hash_ids": blocks}
            print(json.dumps(row), file=file)


def settings_of(scenario, inputs):
    """Of one run, without its place. A run takes 3 to 8 s with the fault."""
    is_steady, in_suite = scenario.fault in STEADY, scenario.mode == "suite"
    match scenario.kind:
        case "training":
            params = _AS_DEEP_ON_S3 if scenario.storage == "s3" else {}
            return {
                "config": f"{inputs}/training.yaml",
                "params": params,
                "num_accelerators": _RANKS,
                "steps": max(30, round((75 if in_suite else 110) / planting.slowness(scenario))),
                **({"on_error": "continue"} if scenario.continues else {}),
            }
        case "checkpoint":
            saves = 5 if scenario.fault == "slowdown" else 2 if is_steady or in_suite else 3
            loaded = saves if scenario.fault == "lost_writes" else 1 if is_steady else 2
            return {
                "config": f"{inputs}/checkpoint.yaml",
                "num_processes": _RANKS,
                "num_checkpoints_write": saves,
                "num_checkpoints_read": 1 if scenario.fault == "slowdown" else loaded,
            }
        case "model-load":  # Each rank reads some 150 slices.
            return {
                "strategy": "slices",
                "tensor_parallel": _RANKS,
                "concurrency": 2,
                "scaling": False,
            }
    return {
        "model": "llama3.1-8b",
        "scale": loads.CHUNK_BYTES / (32 << 20),
        "trace": f"{inputs}/trace.jsonl",
        "prefill_rate": 256 / loads.RECOMPUTE_CHUNK_S,
        "concurrency": 2,
        "num_accelerators": _RANKS,
        "duration": 3 if is_steady or in_suite else 6 if scenario.fault == "slowdown" else 5,
    }


def search_of(scenario, inputs):
    """The function and its keywords, without the place."""
    settings, is_healthy = settings_of(scenario, inputs), scenario.fault == "healthy"
    most = HEALTHY_MOST if is_healthy else 4
    match scenario.kind:
        case "training":
            del settings["num_accelerators"], settings["steps"]
            trial_s = 1.5 if scenario.fault in ("healthy", "cap") else 1
            return raydlio.find_max, {
                **settings,
                "max_accelerators": most,
                "trial_seconds": trial_s,
            }
        case "model-load":
            within_s = 10 if is_healthy else READY_WITHIN_S
            return raydlio.find_max, {
                "kind": "model-load",
                "strategy": "all",
                "concurrency": 16,
                "ready_within": within_s,
                "max_load": most,
            }
    del settings["duration"]
    bounds = {
        "ttft": 1.0,
        "max_load": loads.REQUESTS_PER_S,
        "trial_seconds": 2.5,
        "max_seconds": 12,
    }
    return raydlio.find_max_rate, settings | bounds


def suite_of(scenario, inputs, file, stretch=1):
    """One part, with time for two runs. Returns the suite's keywords, without the place."""
    job = {"kind": scenario.kind, "name": "part", **settings_of(scenario, inputs)}
    job |= {
        "training": {"params": {**job.get("params", {}), "dataset.num_files_train": 200}},
        "checkpoint": {"params": {"checkpoint.scale": 1}},
        "model-load": MODEL,
        "kvcache": {},
    }[scenario.kind]
    if scenario.fault in ("healthy", "outage"):
        job = unprobed(scenario, job)
    file.write_text(yaml.safe_dump({"jobs": [job]}))
    seconds = _SUITE_S.get(scenario.fault, 17) * (1.5 if scenario.busy else 1) * stretch
    return {"file": file, "time_budget": seconds, "space_budget": "2GiB"}


def unprobed(scenario, settings):
    """For a run whose limit nobody asks for. A probe takes as long as the run."""
    return settings if scenario.kind == "kvcache" else settings | {"probe": False}


def advised(settings, advice):
    params = {**settings.get("params", {}), **advice.get("params", {})}
    return settings | advice | ({"params": params} if params else {})
