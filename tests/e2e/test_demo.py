import os
import pty
import subprocess

import pytest

from tests.support.command import RAYDLIO


@pytest.mark.slow
def test_the_demo_shows_bars_on_a_terminal_and_leaves_only_its_result(tmp_path):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*RAYDLIO, "demo"],
        cwd=tmp_path,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        stdout=subprocess.PIPE,
        stderr=theirs,
        text=True,
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal:
        try:
            while chunk := terminal.read(4096):
                screen += chunk
        except OSError:  # How a terminal says that its other end has closed.
            pass
    summary = process.communicate()[0]
    assert process.returncode == 0, screen.decode()
    assert "━" in screen.decode()
    assert all(words in summary for words in ("completed", "AU", "samples/s", "MiB/s"))
    assert "MLPerf" not in summary
    assert os.listdir(tmp_path) == ["results"]
    assert len(list(tmp_path.glob("results/*/result.json"))) == 1
