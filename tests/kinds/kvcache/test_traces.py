"""Traces as they are published and as people save them, and the model of conversations."""

import pytest
from raydlio.kinds.kvcache.models import MODELS

from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.kvcache.requests import conversations, schedule_of
from raydlio.kinds.kvcache.traces import read_trace

MOONCAKE = (
    '{"timestamp": 0, "input_length": 800, "output_length": 5, "hash_ids": [0, 1]}\n'
    '{"timestamp": 2000, "input_length": 1024, "output_length": 5, "hash_ids": [0, 2]}\n'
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
}


def read(tmp_path, data, speedup=1, duration_s=None):
    (tmp_path / "trace").write_bytes(data)
    return read_trace(tmp_path / "trace", speedup, duration_s)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [MOONCAKE, AZURE, BURST], ids=["mooncake", "azure", "burst"])
def test_each_format_gives_the_same_requests(tmp_path, text, saved):
    schedule = read(tmp_path, SAVED[saved](text), speedup=4)
    found = [(r.at_s, r.input_tokens, len(r.chunks)) for r in schedule.requests]
    assert found == [(0, 800, 3), (0.5, 1024, 4)]
    assert schedule.repeated == [0, 2 if text is MOONCAKE else 0]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (MOONCAKE + '\n{"timestamp": 1', "line 4: not JSON"),
        (MOONCAKE + "[1]", "line 3: timestamp is missing"),
        (MOONCAKE.replace("[0, 2]", "[0]"), "line 2: 1,024 tokens need 2 hash_ids, not 1"),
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
    schedule = read_trace(fixtures / "traces/mooncake-conversation.jsonl", 1, None)
    assert sum(request.input_tokens for request in schedule.requests) == 27_441_774
    assert (schedule.repeated_blocks, schedule.requests[-1].at_s) == (15_771, 669)
    assert len(read_trace(fixtures / "traces/azure-llm-2023-conv.csv", 1, None).requests) == 1999


def test_conversations_are_seeded_and_grow():
    first, again, other = (schedule_of(conversations(5, 60, seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first.requests) == 300
    assert all(len(r.chunks) == r.input_tokens // 256 for r in first.requests)
    assert 0.6 < sum(first.repeated) / sum(len(r.chunks) for r in first.requests) < 0.9
    with pytest.raises(UsageError, match="over 500,000 requests"):
        next(conversations(1e9, 60, 0))


def test_a_token_has_the_published_size():
    names = ("tiny-1b", "llama3.1-8b", "llama2-7b", "llama3.1-70b-instruct", "deepseek-v3")
    assert [MODELS[n].token_bytes for n in names] == [24_576, 131_072, 524_288, 327_680, 70_272]
