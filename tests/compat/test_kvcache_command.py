"""mlpstorage's KV cache command, and MLPerf's pattern of requests."""

import json
import os
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.kinds.kvcache.mlperf.driver import MlperfKvCache
from raydlio.kinds.kvcache.mlperf.pattern import OPTIONS, turns
from raydlio.storage.posix import PosixStorage
from raydlio.units import MIB
from tests.support.ranks import ThreadGroup, run_on


def test_the_users_offer_what_their_published_ranges_imply():
    asked = list(takewhile(lambda t: t.at_s < 10, turns(replace(OPTIONS[0], users=3000), 0)))
    assert len(asked) / 3000 / 10 == pytest.approx(2.5, rel=0.06)
    assert fmean(t.context_tokens for t in asked) == pytest.approx(4420, rel=0.06)
    assert fmean(t.output_tokens for t in asked) == pytest.approx(150, rel=0.06)
    assert fmean(not t.decode_reads for t in asked) == pytest.approx(0.13, abs=0.02)


@pytest.mark.parametrize("memory_gib", [0, 0.002])
def test_entries_reach_the_storage_and_stay_within_its_capacity(tmp_path, monkeypatch, memory_gib):
    sizes, held, write, delete = {}, [], PosixStorage.write, PosixStorage.delete

    def writing(storage, key, chunks, **options):
        sizes[key] = write(storage, key, chunks, **options)
        held.append(sum(list(sizes.values())))

    monkeypatch.setattr(PosixStorage, "write", writing)
    monkeypatch.setattr(PosixStorage, "delete", lambda s, k: (sizes.pop(k, 0), delete(s, k)))
    small = {"model": "tiny-1b", "users": 30, "duration_s": 1.5, "tensor_parallel": 384}
    option = replace(OPTIONS[1], cpu_memory_gib=memory_gib, **small)
    result = run_on(ThreadGroup(1), MlperfKvCache(tmp_path, 1, [option], capacity_bytes=2 * MIB))
    (found,), (part,) = result.options, result.rank_trials
    assert 0 < max(held) <= 2 * MIB
    assert part.counts["hits"] > part.counts["requests"] > 0
    assert found.real_bytes_per_s > 0
    assert bool(found.write_bytes_per_s) == (not memory_gib)  # MLPerf leaves demotions out.
    assert os.listdir(tmp_path) == []


def test_a_run_writes_mlperfs_files(cluster, raydlio_cli, tmp_path):
    words = "open kvcache run --cache-dir c -rd r -nu 4 -d 1 --trials 1 --inter-option-delay 0.1"
    done = raydlio_cli(*words.split(), "--generation-mode", "none", "-np", 2, "--json")
    assert done.status == 0, done.stderr
    folder = Path(done.json["results_path"])
    assert folder.parent == tmp_path / "r/kv_cache/tiny-1b/run"
    summary = json.loads((folder / "summary.json").read_text())
    assert (list(summary["options"]), summary["total_ranks"]) == (["1", "2", "3"], 2)
    ranks = [json.loads(p.read_text())["summary"] for p in folder.glob("option_2/trial_0/*/*")]
    speeds = [rank["avg_throughput_tokens_per_sec"] for rank in ranks]
    option = summary["options"]["2"]
    assert option["aggregated_avg_throughput_tokens_per_sec"] == pytest.approx(sum(speeds))
    assert option["cpu_tier_ranks"] == [0, 1]
    result = raydlio.load_result(folder)
    assert "memory_only" in {warning.code for warning in result.warnings}
    assert result.rules.category == "INVALID"  # The cache and the results share a filesystem.


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ("closed kvcache run --cache-dir c --num-users 3", "CLOSED fixes --num-users"),
        ("open kvcache run --cache-dir c --enable-rag", "lacks --enable-rag"),
        ("open kvcache run --cache-dir c --capacity 1MiB", "too little"),
        ("open kvcache run", "--cache-dir is missing"),
        ("whatif kvcache datagen", "expected run or datasize"),
    ],
)
def test_refusals(capsys, words, problem):
    assert main(words.split()) == 2
    assert problem in capsys.readouterr().err


def test_closed_has_the_three_official_options(capsys):
    assert main(["closed", "kvcache", "datasize", "--hosts", "a,b", "--npernode=4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["ranks"], plan["trials"]) == (8, 3)
    options = [(o["users"], o["cpu_memory_gib"], o["duration_s"]) for o in plan["options"]]
    assert options == [(200, 0, 300), (100, 4, 300), (70, 0, 300)]
