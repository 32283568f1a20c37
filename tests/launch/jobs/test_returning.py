"""What comes back from a job: its answer, its files, and the dashboard's own errors."""

import contextlib
import http.server
import json
import os
import pickle
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import raydlio
from raydlio.launch.jobs import parcel
from raydlio.launch.jobs.dashboard import Dashboard, JobRecord
from raydlio.launch.jobs.download import Places, download
from raydlio.launch.jobs.following import Follower
from raydlio.launch.jobs.outbox import Outbox
from raydlio.launch.jobs.parcel import Ended
from raydlio.launch.options import Launch


def reopened(ended):
    content = parcel.pack(ended, ["/head"])
    return parcel.unpack(content, ["raydlio"], lambda text: text.replace("/head", "/laptop"))


def test_an_answer_keeps_its_types_and_gets_this_machines_paths():
    error = raydlio.RunError("see /head/a", "hint")
    error.result = {"table": pa.table({"a": [1]}), "n": np.float64(2), "at": Path("/other")}
    back = reopened(Ended(error=error)).error
    assert (type(back), back.message) == (raydlio.RunError, "see /laptop/a")
    assert back.result == {"table": pa.table({"a": [1]}), "n": 2.0, "at": "/other"}


@pytest.mark.parametrize("named", [os.system, raydlio.load_result, Outbox, eval])
def test_an_answer_can_name_nothing_that_acts(named):
    with pytest.raises(raydlio.ClusterError, match="cannot be read: it holds a"):
        parcel.unpack(pickle.dumps(Ended(value=named)), ["raydlio"], str)


@pytest.fixture
def job(tmp_path):
    """A job's outbox, and a follower whose dashboard serves that folder."""
    logs, record = tmp_path / "logs", JobRecord(id="j/1", status="SUCCEEDED", node_id="n")
    record.metadata["raydlio"] = "0"

    def listed(node, pattern):
        return [str(path.relative_to(logs)) for path in logs.glob(pattern) if path.is_file()]

    dashboard = SimpleNamespace(
        job=lambda job: record,
        list_files=listed,
        read_file=lambda node, name: (logs / name).read_bytes(),
    )
    follower = Follower(dashboard, "j/1", Launch(), raydlio.Observer())
    follower.refresh()
    return Outbox("j/1", logs), follower


def test_each_event_comes_once_and_in_order_across_parts_and_processes(job):
    outbox, follower = job
    for number in range(3000):
        outbox = Outbox(outbox.job, outbox.logs) if number % 700 == 0 else outbox
        outbox.note(f"note {number} \udcff")
    notes = [event["note"] for event in follower.events() if "note" in event]
    assert notes == [f"note {number} \udcff" for number in range(3000)]
    assert len(list(outbox.folder.glob("events/*"))) > 2


def test_a_users_file_is_never_replaced_and_a_second_fetch_changes_nothing(job, tmp_path):
    outbox, follower = job
    (theirs := outbox.new_output("results") / "run").mkdir(parents=True)
    (theirs / "result.json").write_text(json.dumps({"path": str(theirs)}))
    here = tmp_path / 'my "résults"'

    def fetch(**more):
        return download(follower, Places([str(here)], **more), raydlio.Observer())

    mine = here / "run/result.json"
    assert fetch() == fetch() == [str(mine)]
    assert json.loads(mine.read_text()) == {"path": str(here / "run")}
    mine.write_text("mine")
    assert fetch() == [str(here / "j_1/run/result.json")]
    assert mine.read_text() == "mine"
    assert fetch(continued={str(mine): b"mine"}) == [str(mine)]


@contextlib.contextmanager
def serving(answer):
    """`answer(headers)` gives the status and the body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def guarded(headers):
    given = headers.get("Authorization")
    return (
        (200, '{"ray_version": "2.61.0"}')
        if given == "Bearer right"
        else (401 + 2 * bool(given), "")
    )


@pytest.mark.parametrize(
    ("answer", "token", "message"),
    [
        (guarded, None, "wants a token"),
        (guarded, "wrong-token", "refuses the token in RAY_AUTH_TOKEN"),
        (lambda _: (200, "<html>"), None, "is no Ray dashboard"),
        (lambda _: (200, '{"ray_version": "2.9.3"}'), None, "has Ray 2.9.3"),
    ],
)
def test_a_dashboard_that_does_not_serve_is_explained(answer, token, message, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token or "")
    with serving(answer) as url, pytest.raises(raydlio.RaydlioError, match=message) as refusal:
        Dashboard(url).check()
    assert "wrong-token" not in str(refusal.value)


def test_the_token_comes_from_its_file_and_goes_only_where_it_is_asked_for(monkeypatch, tmp_path):
    (path := tmp_path / "token").write_bytes(b"\xef\xbb\xbfright\r\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(path))
    seen = []
    with serving(lambda h: seen.append(h.get("Authorization")) or guarded(h)) as url:
        Dashboard(f"{url}/").check()
    assert seen == [None, "Bearer right"]


def test_a_dead_address_is_named_without_its_password():
    with pytest.raises(raydlio.ClusterError, match=r"at http://127\.0\.0\.1:9: Connection ref"):
        raydlio.fetch("any", address="http://me:hush@127.0.0.1:9")


@pytest.mark.parametrize("detach", [False, True])
def test_results_that_cannot_be_written_cost_no_job(detach, tmp_path):
    (file := tmp_path / "file").touch()
    for place in ("/proc/results", file):
        with pytest.raises(raydlio.UsageError, match="cannot write results in"):
            raydlio.demo(address="http://127.0.0.1:9", results_dir=place, detach=detach)
