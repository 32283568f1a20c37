"""Traces as they are published and as people save them, and the model of conversations."""

import gzip
import json
import random

import pytest

from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.kvcache.prompt_files import PromptFiles, with_a_perfect_cache
from raydlio.kinds.kvcache.requests import conversations, schedule_of
from raydlio.kinds.kvcache.traces import read_trace

MOONCAKE = (
    '{"timestamp": 0, "input_length": 800, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 2000, "input_length": 1024, "output_length": 5, "hash_ids": [0, 2]}\n'
)
QWEN = "".join(
    json.dumps({"timestamp": at_s, "input_length": tokens, "hash_ids": [*range(32), *rest]}) + "\n"
    for at_s, tokens, rest in ((61.0, 800, range(100, 118)), (63.0, 1024, range(200, 232)))
)
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:15:46.6805900,800,44\n2023-11-16 18:15:48.6805900,1024,109\n"
)
BURST = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,800,18,818,API log\n6,GPT-4,300,0.0,300,API log\n7,GPT-4,1024,2,1026,API log\n"
)
SAVED = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "upper case": lambda text: text.upper().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def read(tmp_path, data, speedup=1, duration_s=None, chunk_tokens=256, **reuse):
    (tmp_path / "trace").write_bytes(data)
    return read_trace(tmp_path / "trace", speedup, duration_s, chunk_tokens, **reuse)


def hits(schedule, chunk_tokens=256):
    return with_a_perfect_cache(schedule.requests, PromptFiles(chunk_tokens, [None]))[0]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(
    "text", [MOONCAKE, QWEN, AZURE, BURST], ids=["mooncake", "qwen", "azure", "burst"]
)
def test_each_format_gives_the_same_requests(tmp_path, text, saved):
    schedule = read(tmp_path, SAVED[saved](text), speedup=4)
    found = [(r.at_s, r.input_tokens, len(r.chunks)) for r in schedule.requests]
    assert found == [(0, 800, 3), (0.5, 1024, 4)]
    assert hits(schedule) == [0, 2 if text in (MOONCAKE, QWEN) else 3]


@pytest.mark.parametrize("text", [MOONCAKE, QWEN], ids=["mooncake", "qwen"])
@pytest.mark.parametrize(("chunk_tokens", "shared"), [(16, 32), (64, 8), (200, 2), (768, 0)])
def test_a_chunk_repeats_only_if_all_its_blocks_do(tmp_path, text, chunk_tokens, shared):
    schedule = read(tmp_path, text.encode(), chunk_tokens=chunk_tokens)
    assert hits(schedule, chunk_tokens) == [0, shared]


def test_qwens_ids_repeat_only_after_the_same_prefix_and_short_prompts_tell_nothing(tmp_path):
    rows = [(0, 9, [1]), (1.5, 32, [2, 3]), (2.5, 32, [4, 3]), (4, 40, [2, 3, 5])]
    names = ("timestamp", "input_length", "hash_ids")
    text = "\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    schedule = read(tmp_path, text.encode(), chunk_tokens=16)
    assert [request.at_s for request in schedule.requests] == [0, 1.5, 2.5, 4]
    assert hits(schedule, 16) == [0, 0, 0, 2]


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[:12] + bytes(99)])
def test_a_damaged_gzip_file_is_refused(tmp_path, spoil):
    with pytest.raises(ConfigError, match="damaged or incomplete gzip"):
        read(tmp_path, spoil(gzip.compress(AZURE.encode())))


@pytest.mark.parametrize("share", [0, 0.2, 0.6])
def test_a_trace_without_prefixes_gets_the_stated_share_by_its_seed(tmp_path, share):
    draw = random.Random(0)
    rows = (f"{number / 4},{draw.randint(100, 3000)}\n" for number in range(300))
    data = ("TIMESTAMP,ContextTokens\n" + "".join(rows)).encode()
    first, again, other, faster = (
        read(tmp_path, data, speedup, chunk_tokens=16, reuse=share, seed=seed)
        for seed, speedup in ((1, 1), (1, 1), (2, 1), (1, 8))
    )
    tokens = sum(request.input_tokens for request in first.requests)
    assert 16 * sum(hits(first, 16)) / tokens == pytest.approx(share, abs=0.01)
    assert first == again and (first != other) == (share > 0)
    assert hits(faster, 16) == hits(first, 16)


def test_a_trace_with_prefixes_takes_no_model_of_reuse(tmp_path):
    with pytest.raises(UsageError, match="says which prompts repeat"):
        read(tmp_path, MOONCAKE.encode(), reuse=0.5)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (MOONCAKE + '\n{"timestamp": 1', "line 4: not JSON"),
        (MOONCAKE + "[1]", "line 3: timestamp is missing"),
        (MOONCAKE.replace("[0, 2]", "[0]"), "line 2: 1,024 tokens need 2 hash_ids, not 1"),
        (QWEN.replace("1024", "1100"), "line 2: 1,100 tokens need 69 hash_ids, not 64"),
        (MOONCAKE.replace("2000", "NaN"), "line 2: timestamp is 'nan'"),
        (AZURE.replace("1024", "-3"), "line 3: the number of input tokens is '-3'"),
        (AZURE.replace("1024", "1e30"), "line 3: .* not a whole number up to"),
        (AZURE.replace(",109", ""), "line 3: 2 columns"),
        (AZURE.replace("2023-11-16", "11/16/23"), "line 2: the timestamp is '11/16/23"),
        (BURST.replace("\n7,", "\n#REF!,"), "line 4: the timestamp is '#REF!'"),
        (f"[\n{MOONCAKE}]", "line 1: a JSON array"),
        (f"```json\n{MOONCAKE}```", "line 1: a Markdown fence"),
        ("a,b\n1,2\n", "line 1: no header"),
        ("\n", "has no requests"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=problem):
        read(tmp_path, text.encode())


def test_a_duration_cuts_the_trace_after_the_speed_up(tmp_path):
    schedules = [read(tmp_path, AZURE.encode(), speedup, 1.5) for speedup in (1, 2)]
    assert [(len(each.requests), each.duration_s) for each in schedules] == [(1, 1.5), (2, 1)]


def test_the_published_samples_have_their_totals(fixtures):
    schedule = read_trace(fixtures / "traces/mooncake-conversation.jsonl", 1, None, 256)
    assert sum(request.input_tokens for request in schedule.requests) == 27_441_774
    assert (schedule.repeated_blocks, schedule.requests[-1].at_s) == (15_771, 669)
    assert (
        len(read_trace(fixtures / "traces/azure-llm-2023-conv.csv", 1, None, 256).requests) == 1999
    )


def test_conversations_are_seeded_and_grow():
    first, again, other = (schedule_of(conversations(5, 60, seed, 256)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first.requests) == 300
    assert all(len(r.chunks) == r.input_tokens // 256 for r in first.requests)
    assert 0.6 < sum(hits(first)) / sum(len(r.chunks) for r in first.requests) < 0.9
    with pytest.raises(UsageError, match="over 500,000 requests"):
        next(conversations(1e9, 60, 0, 256))
