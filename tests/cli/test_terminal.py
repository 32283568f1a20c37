"""What makes the command pleasant in a terminal."""

import re
import subprocess

import pytest

from raydlio.cli.command import COMMANDS, Task
from raydlio.cli.main import build_parser, main
from raydlio.metrics.progress import Progress
from raydlio.output import progress
from raydlio.output.text import wrapped

OTHERS = Task.OTHER_TOOLS.value


def test_help_groups_the_verbs_with_other_tools_spellings_last():
    text = build_parser().format_help(whole=True)
    others = text[text.index(OTHERS) : text.index("options:")].splitlines()[1:]
    assert text.index("demo") < text.index("find-max") < text.index(OTHERS)
    names = {line.split()[0] for line in others if line[2:3].strip()}
    assert {"training", "closed", "dlio"} <= names
    assert all("mlpstorage" in line or "dlio" in line for line in others if line[2:3].strip())


def helped(capsys, *words):
    with pytest.raises(SystemExit) as ended:
        main(words)
    assert ended.value.code == 0
    return capsys.readouterr().out


def test_the_short_help_has_a_few_verbs_and_names_the_way_to_all(capsys):
    short, whole = helped(capsys, "--help"), helped(capsys, "--help-all")
    few, every = (set(re.findall(r"^  ([a-z][\w-]+)  ", text, re.M)) for text in (short, whole))
    assert {"demo", "suite", "run", "io", "compare", "report", "clean"} <= few
    assert len(few) <= 8 and "--help-all" in short
    assert every >= {name for name, each in COMMANDS.items() if each.summary} | {"kvcache"}


def test_a_verbs_short_help_only_names_its_rare_flags(capsys):
    short, whole = helped(capsys, "kvcache", "-h"), helped(capsys, "kvcache", "--help-all")
    assert "--hosts H" in short and "--bind-to" in "".join(short.split())
    for rare in ("pin each rank", "--kv-heads N"):
        assert rare in whole and rare not in short
    assert "pin each rank" in helped(capsys, "doctor", "--help")


def test_a_verb_is_the_same_when_only_its_module_is_loaded():
    def parsers(first_word):
        return build_parser(first_word)._actions[-1].choices

    for verb, parser in parsers(None).items():
        assert parsers(verb)[verb].format_help() == parser.format_help()


def test_bash_completes_verbs_and_flags(capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out

    def completed(*words):
        line = f"COMP_WORDS=(raydlio {' '.join(words)}); COMP_CWORD={len(words)}"
        asking = f'{script}\n{line}; _shtab_raydlio; echo "${{COMPREPLY[*]}}"'
        return subprocess.run(["bash"], input=asking, text=True, capture_output=True).stdout.split()

    assert completed("sui") == ["suite"]
    assert completed("suite", "--time") == ["--time-budget"]


def test_long_lines_break_between_words_and_keep_their_column():
    text = "  Bottleneck  the read-ahead is too shallow for /a/very/long/path/that/stays/whole"
    assert wrapped(text, 40).splitlines() == [
        "  Bottleneck  the read-ahead is too",
        "              shallow for",
        "              /a/very/long/path/that/stays/whole",
    ]


def test_progress_shows_au_and_throughput(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_INTERVAL_S", 0)
    lines = progress.Lines()
    for done in (0, 5):
        lines.progress(Progress("epoch 1/1", done, 9, "steps", done * 2**20, au_percent=87.25))
    assert "5/9 steps, AU 87.2%, " in (last := capsys.readouterr().err.splitlines()[-1])
    assert last.endswith("iB/s")
