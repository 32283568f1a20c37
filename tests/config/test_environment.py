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


AZURE_POD = {
    "AZURE_CLIENT_ID": "workers",
    "AZURE_TENANT_ID": "tenant",
    "AZURE_FEDERATED_TOKEN_FILE": "token",
    "AZURE_AUTHORITY_HOST": "https://login.example",
}
AZURE_SECRET = {"AZURE_CLIENT_ID": "mine", "AZURE_CLIENT_SECRET": "hunter2"}
AWS_POD = {"AWS_ROLE_ARN": "workers", "AWS_WEB_IDENTITY_TOKEN_FILE": "token"}
AWS_CONTAINER = {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/own"}
REGION = {"AWS_REGION": "eu-1"}
KEY_FILE = {"GOOGLE_APPLICATION_CREDENTIALS": "hosts.json"}
CA = {"AWS_CA_BUNDLE": "hosts.pem"}


def on_a_worker(own, inherited, **given):
    """The storage variables of a rank, whose driver had `inherited` in its environment."""
    os.environ.update(inherited)
    environment = collect_environment(**given)
    os.environ.clear()
    os.environ.update(own)
    environment.apply()
    return dict(os.environ)


@pytest.mark.parametrize("own", [AZURE_POD, AWS_POD, AWS_CONTAINER, REGION, KEY_FILE, CA])
def test_a_worker_keeps_its_identity_but_no_endpoint_key_or_profile(own):
    stale = ["AWS_ENDPOINT_URL", "AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL", "AWS_PROFILE"]
    stale += ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_CONFIG_FILE", "S3_ENDPOINT_URIS"]
    blank = dict.fromkeys(own, "")
    assert on_a_worker(own | dict.fromkeys(stale, "stale"), {}, exports=blank) == own


@pytest.mark.parametrize(
    ("own", "drivers", "is_portable"),
    [
        (AZURE_POD, AZURE_SECRET, True),
        (REGION, {"AWS_DEFAULT_REGION": "us-2"}, True),
        (KEY_FILE, {"GOOGLE_APPLICATION_CREDENTIALS": "everywhere"}, True),
        (KEY_FILE, {"GOOGLE_APPLICATION_CREDENTIALS": "only-the-drivers"}, False),
        (CA, {"AWS_CA_BUNDLE": "only-the-drivers"}, False),
        (AZURE_POD, AZURE_POD | {"AZURE_CLIENT_ID": "heads"}, False),
        (AZURE_SECRET, {"AZURE_TENANT_ID": "another"}, False),
        (AWS_POD, AWS_POD | {"AWS_ROLE_ARN": "heads"}, False),
        (AWS_CONTAINER, AWS_POD, False),
        (AWS_CONTAINER, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://heads"}, False),
    ],
)
@pytest.mark.parametrize("route", ["inherited", "-x", ".env", "to a bare host"])
def test_an_identity_is_wholly_the_drivers_or_wholly_the_hosts(
    tmp_path, own, drivers, is_portable, route
):
    for name in ("everywhere", "token"):
        (tmp_path / name).touch()
    if route == ".env":
        (tmp_path / ".env").write_text("\n".join(map("=".join, drivers.items())))
    found = on_a_worker(
        {} if route == "to a bare host" else own,
        {} if route == ".env" else drivers,
        exports=list(drivers) if route == "-x" else (),
    )
    assert found == (own if route == "inherited" and not is_portable else drivers)
