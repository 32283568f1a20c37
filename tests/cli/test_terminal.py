"""What makes the command pleasant in a terminal."""

import subprocess

from raydlio.cli.command import Task
from raydlio.cli.main import build_parser, main
from raydlio.metrics.progress import Progress
from raydlio.output import progress
from raydlio.output.text import wrapped

OTHERS = Task.OTHER_TOOLS.value


def test_help_groups_the_verbs_with_other_tools_spellings_last():
    text = build_parser().format_help()
    others = text[text.index(OTHERS) : text.index("options:")].splitlines()[1:]
    assert text.index("demo") < text.index("find-max") < text.index(OTHERS)
    names = {line.split()[0] for line in others if line[2:3].strip()}
    assert {"training", "closed", "dlio"} <= names
    assert all("mlpstorage" in line or "dlio" in line for line in others if line[2:3].strip())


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
