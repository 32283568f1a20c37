import os
import pickle
from urllib.parse import quote

import pytest

from raydlio.config.environment import Environment, collect_environment, is_storage_variable
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError

SECRET = "wJal/r+${HOME}#x"


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = {name: value for name, value in os.environ.items() if not is_storage_variable(name)}
    monkeypatch.setattr(os, "environ", others)


def test_only_storage_variables_are_taken_from_the_process():
    wanted = dict.fromkeys(["AWS_A", "S3DLIO_A", "S3_A", "AZURE_A", "GOOGLE_A", "BUCKET"], "1")
    os.environ.update(wanted, BUCKETS="1")
    assert collect_environment().values == wanted


def test_each_source_wins_over_the_one_before(tmp_path):
    (tmp_path / ".env").write_text("A=file\nB=file\nC=file\nAWS_REGION=file\n")
    os.environ.update(B="real", C="real", D="real", AWS_ENDPOINT_URL_S3="http://old")
    before = dict(os.environ)
    options = {"region": "option", "endpoint_url": "http://new"}
    workload = Workload.from_dict({"storage.storage_options": options})
    found = collect_environment(exports=["C=x=y", "D", "E=", "AWS_REGION=x"], workload=workload)
    assert found.values == {
        "A": "file",
        "B": "real",
        "C": "x=y",
        "D": "real",
        "E": "",
        "AWS_REGION": "option",
        **dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"], "http://new"),
    }
    assert os.environ == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_env_file_as_people_save_it(tmp_path, encoding):
    text = f"export A={SECRET}\r\n\r\n# note\r\n B = \"{SECRET}\" # note\r\nC='a b'\r\nexport C"
    (tmp_path / "lab.env").write_bytes(text.encode(encoding))
    assert collect_environment(env_file="lab.env").values == {"A": SECRET, "B": SECRET, "C": "a b"}


@pytest.mark.parametrize("line", ["hunter2", "KEY: hunter2", 'KEY="hunter2', "1KEY=hunter2"])
def test_a_bad_line_is_named_and_not_shown(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n\n{line}\n")
    with pytest.raises(ConfigError, match=r"\.env, line 4") as caught:
        collect_environment()
    assert "hunter2" not in str(caught.value)


def test_a_named_file_must_exist_and_a_virtualenv_named_env_is_passed_over(tmp_path):
    (tmp_path / ".env").mkdir()
    assert collect_environment().values == {}
    with pytest.raises(ConfigError, match=r"lab\.env"):
        collect_environment(env_file="lab.env")


@pytest.mark.parametrize(
    ("word", "said"),
    [("NOT_SET", "NOT_SET: no such"), ("hunter2", "no such"), ("a b=hunter2", "not NAME")],
)
def test_a_bad_export_is_refused(word, said):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "hunter2"
    with pytest.raises(ConfigError, match=said) as caught:
        collect_environment(exports=[word])
    assert "hunter2" not in str(caught.value)


def test_only_harmless_values_are_shown():
    shown = {"AWS_REGION": "eu-1", "BUCKET": "b", "S3DLIO_FOLLOW_REDIRECTS": "1"}
    hidden = {"AWS_SECRET_ACCESS_KEY": "123456", "S3DLIO_NEW": SECRET, "MINE": "1"}
    endpoints = {"S3_ENDPOINT_URIS": "http://me:p/w@a:1,http://b:2/s3?sig=xyz"}
    environment = collect_environment(exports=shown | hidden | endpoints)
    assert environment.masked() == {
        **shown,
        **dict.fromkeys(hidden, "***"),
        "S3_ENDPOINT_URIS": "http://a:1,http://b:2/s3",
    }
    assert SECRET not in repr(environment)
    assert pickle.loads(pickle.dumps(environment)) == environment


def test_redaction_removes_secrets_and_keeps_the_message_readable():
    environment = Environment(
        {
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": "http://me:hunter2@host",
            "AZURE_STORAGE_CONNECTION_STRING": "AccountName=a;AccountKey=c2VjcmV0==",
            "DEBUG": "1",
            "DATA": "/mnt/data",
        }
    )
    message = f"rank 1, /mnt/data: {SECRET} {quote(SECRET, safe='')} hunter2 c2VjcmV0=="
    assert environment.redact(message) == "rank 1, /mnt/data: *** *** *** ***"


def test_a_stale_variable_on_a_worker_never_wins():
    os.environ.update(AWS_SESSION_TOKEN="old", BUCKET="old", OWN="1", AWS_EC2_METADATA_DISABLED="1")
    Environment({"BUCKET": "new"}).apply()
    assert "AWS_SESSION_TOKEN" not in os.environ
    kept = [os.environ[name] for name in ("BUCKET", "OWN", "AWS_EC2_METADATA_DISABLED")]
    assert kept == ["new", "1", "1"]
