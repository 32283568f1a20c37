"""Reaching an object store: endpoints, keys and TLS, and what `check` says of each mistake."""

import os
import socket

import pytest

from raydlio.errors import ConfigError, StorageError
from raydlio.storage.objects.aws import is_virtual_hosted
from raydlio.storage.objects.endpoints import choose_endpoint, endpoints, proxy_for
from raydlio.storage.registry import open_storage
from raydlio.units import MIB
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import DOMAIN
from tests.support.storage_process import storage_process
from tests.support.storages import azurite, google_env

CHECK = "storage.check(writing=True)"


def use_every_operation(run):
    run(CHECK)
    for key, size_bytes in (("a/small", 10), ("a/large", 17 * MIB)):
        run("storage.write(key, [bytes(size_bytes)])", key=key, size_bytes=size_bytes)
        assert run("len(storage.read_bytes(key)), storage.size(key)", key=key) == (size_bytes,) * 2
    run("storage.delete('a/large')")
    assert run("list(storage.list()), storage.retries") == (["a/small"], 0)


def failed_check(root, env, expression=CHECK, **options):
    with storage_process(root, env, **options) as run, pytest.raises(StorageError) as caught:
        run(expression)
    assert root in caught.value.message
    return str(caught.value)


def test_an_installed_pytorch_is_loaded_only_by_the_users_own_import(s3_server, s3_root, tmp_path):
    (tmp_path / "torch.py").write_text("import sys\nsys.tried_torch = True\nraise ImportError")
    tried = "hasattr(__import__('sys'), 'tried_torch')"
    with storage_process(s3_root, s3_server.env, cwd=tmp_path) as run:
        use_every_operation(run)
        assert run(f"storage.size('missing'), {tried}") == (None, False)
        assert run(f"callable(__import__('s3dlio').get), {tried}") == (True, True)


@pytest.mark.parametrize("tls", [False, True])
def test_an_endpoint_may_have_a_path_and_redirect(s3_server, s3_root, tls):
    with FaultyProxy(s3_server, prefix="/s3", tls=tls) as proxy:
        proxy.redirect = True
        with storage_process(s3_root, proxy.env | {"S3DLIO_FOLLOW_REDIRECTS": "1"}) as run:
            use_every_operation(run)


def test_a_redirect_to_another_server_is_followed_without_the_keys(s3_server, s3_root, proxy):
    with FaultyProxy(s3_server) as second:
        proxy.redirect = second.endpoint
        env = proxy.env | {"S3DLIO_FOLLOW_REDIRECTS": "1"}
        assert "access is denied" in failed_check(s3_root, env)
        assert second.requests


def test_an_endpoints_path_needs_no_final_slash(s3_server, s3_root):
    with FaultyProxy(s3_server, prefix="/s3") as proxy:
        env = proxy.env | {"AWS_ENDPOINT_URL": proxy.endpoint.removesuffix("/")}
        with storage_process(s3_root, env) as run:
            use_every_operation(run)


@pytest.mark.parametrize("region", [None, ""])
def test_the_root_may_be_a_whole_bucket_and_the_region_unset(s3_server, region):
    root = f"s3://{s3_server.new_bucket()}"
    with storage_process(root, s3_server.env | {"AWS_REGION": region}) as run:
        use_every_operation(run)


def test_a_rank_uses_only_its_own_endpoint(s3_server, s3_root, proxy):
    with FaultyProxy(s3_server) as second:
        env = proxy.env | {"S3_ENDPOINT_URIS": f"{proxy.endpoint}, {second.endpoint}/,"}
        with storage_process(s3_root, env, rank=3) as run:
            use_every_operation(run)
        assert second.requests
    assert not proxy.requests


def test_a_process_cannot_change_its_endpoint_unnoticed(s3_server, s3_root, proxy):
    with storage_process(s3_root, s3_server.env) as run:
        run("__import__('os').environ.update(env)", env=proxy.env)
        with pytest.raises(StorageError, match="already uses"):
            run("open_storage(storage.root)")


@pytest.mark.parametrize(
    ("change", "cause", "hint"),
    [
        ({"AWS_ACCESS_KEY_ID": "STRANGER"}, "does not know the access key", "AWS_ACCESS_KEY_ID"),
        ({"AWS_SECRET_ACCESS_KEY": "mistyped-secret"}, "secret key is wrong", "AWS_SECRET"),
        ({"AWS_SECRET_ACCESS_KEY": None}, "AWS_SECRET_ACCESS_KEY must be set", ".env"),
        ({"AWS_CA_BUNDLE": "/no/such.pem"}, "CA bundle cannot be used", "on every host"),
    ],
)
def test_check_tells_wrong_settings_apart(s3_server, s3_root, change, cause, hint):
    message, _, advice = failed_check(s3_root, s3_server.env | change).partition("\n")
    assert cause in message
    assert hint in advice
    assert "mistyped-secret" not in message


@pytest.mark.parametrize("writing", [False, True])
def test_check_names_a_missing_bucket(s3_server, writing):
    check = f"storage.check(writing={writing})"
    assert "bucket does not exist" in failed_check("s3://absent/data", s3_server.env, check)


def test_check_names_a_dead_endpoint(s3_server, s3_root):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        message = failed_check(s3_root, s3_server.env | {"AWS_ENDPOINT_URL": endpoint})
    assert f"at {endpoint}: the endpoint cannot be reached (3 attempts" in message


def test_check_names_mistakes_of_tls_and_of_the_path(s3_server, s3_root):
    with FaultyProxy(s3_server, prefix="/s3", tls=True) as proxy:
        assert "not trusted" in failed_check(s3_root, proxy.env | {"AWS_CA_BUNDLE": None})
        no_path = {"AWS_ENDPOINT_URL": proxy.endpoint.removesuffix("/s3/")}
        assert "the path of AWS_ENDPOINT_URL" in failed_check(s3_root, proxy.env | no_path)
    no_tls = {"AWS_ENDPOINT_URL": s3_server.endpoint.replace("http", "https")}
    assert "does not speak TLS" in failed_check(s3_root, s3_server.env | no_tls)


def test_keys_that_may_only_read_pass_for_reading_alone(s3_server, s3_root):
    with storage_process(s3_root, s3_server.reader_env) as run:
        run("storage.check(writing=False)")
        for denied in (CHECK, "list(storage.list())"):
            with pytest.raises(StorageError, match="access is denied"):
                run(denied)


def test_a_dotenv_on_the_host_plays_no_part(s3_server, s3_root, proxy, tmp_path):
    (tmp_path / ".env").write_text("AWS_SESSION_TOKEN=stale\nAWS_CA_BUNDLE=/no/such.pem\n")
    with storage_process(s3_root, proxy.env | {"S3DLIO_LOAD_DOTENV": "1"}, cwd=tmp_path) as run:
        run(CHECK)
    assert proxy.requests


def test_a_host_with_no_ca_certificates_is_told_so(s3_root, proxy, tmp_path):
    (tmp_path / "none").mkdir()
    bare = {"SSL_CERT_FILE": None, "SSL_CERT_DIR": str(tmp_path / "none")}
    said = failed_check(s3_root, proxy.env | bare)
    assert "ca-certificates" in said and "1 attempt" in said


def test_googles_errors_are_told_apart(s3_server, proxy, tmp_path):
    env = google_env(proxy)
    assert "access is denied" in failed_check(f"gs://{s3_server.new_bucket()}/data", env)
    proxy.is_public = True
    assert "bucket does not exist" in failed_check("gs://absent/data", env)
    assert not [each for each in proxy.requests if "computeMetadata" in each.path]
    env |= {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "absent.json")}
    del env["GOOGLE_SKIP_SIGNATURE"]
    assert "Google's credentials" in failed_check("gs://absent/data", env)


def test_a_public_bucket_needs_no_keys(s3_root, proxy):
    proxy.is_public = True
    env = {"AWS_ENDPOINT_URL": proxy.endpoint, "AWS_NO_SIGN_REQUEST": "true"}
    with storage_process(s3_root, env) as run:
        use_every_operation(run)


@pytest.mark.parametrize("setting", ["variable", "profile"])
def test_a_store_may_take_only_virtual_hosted_addresses(s3_root, proxy, tmp_path, setting):
    proxy.virtual_hosts_only = True
    ambient = dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy"))
    env = ambient | proxy.env | {"HTTP_PROXY": proxy.endpoint, "AWS_ENDPOINT_URL": None}
    env["AWS_ENDPOINT_URL_S3"] = f"http://{DOMAIN}:{proxy.server.port}"
    if setting == "variable":
        assert "Set AWS_S3_ADDRESSING_STYLE=virtual" in failed_check(s3_root, env)
        env["AWS_S3_ADDRESSING_STYLE"] = "virtual"
    else:
        keys = "".join(f"{name.lower()} = {env.pop(name)}\n" for name in [*env] if "KEY" in name)
        keys += f"endpoint_url = {env.pop('AWS_ENDPOINT_URL_S3')}\n"
        (tmp_path / "config").write_text(f"[profile lab]\n{keys}s3 =\n  addressing_style = virtual")
        env |= {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "lab"}
    with storage_process(s3_root, env) as run:
        use_every_operation(run)
        assert run("list(dict(storage.walk())), list(storage.uploads())") == (["a/small"], [])


@pytest.mark.parametrize(
    ("style", "bucket", "endpoint", "is_virtual"),
    [
        ("Virtual", "data", "", True),
        ("virtual", "my.data", "http://host", True),
        ("virtual", "my.data", "https://host", False),
        ("virtual", "my_data", "http://host", False),
        ("virtual", "data", "http://10.0.0.1:9000", False),
        ("auto", "data", "https://host", False),
        ("path", "data", "", False),
    ],
)
def test_the_bucket_is_in_the_host_where_that_is_asked_and_can_work(
    monkeypatch, style, bucket, endpoint, is_virtual
):
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", style)
    assert is_virtual_hosted(bucket, endpoint) == is_virtual


def test_an_unknown_addressing_style_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_S3_ADDRESSING_STYLE", "dns")
    with pytest.raises(ConfigError, match="AWS_S3_ADDRESSING_STYLE is 'dns'"):
        open_storage("s3://bucket/data")


def test_a_large_object_is_streamed_to_azure():
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"
    upload = "storage.write('large', [bytes(1 << 20)] * mib)"
    small_parts = {"S3DLIO_MULTIPART_PART_SIZE_MB": "5", "S3DLIO_MULTIPART_MAX_IN_FLIGHT": "2"}
    with azurite() as place, storage_process(place.roots[0], place.env | small_parts) as run:
        run(upload, mib=20)
        before = run(peak)
        assert run(upload, mib=160) == run("storage.size('large')") == 160 * MIB
        assert run(peak) - before < 80 * MIB


@pytest.mark.parametrize(
    "root",
    [
        *("s3://", "s3://s3://b/x", "s3://b//x", "s3://b/./x", "s3://b/x/..", "s3://b/x*"),
        *("s3://k:hush@b/x", "s3://h:9/b", "az://a"),
    ],
)
def test_a_malformed_root_is_refused(root):
    with pytest.raises(ConfigError, match="does not have the form") as caught:
        open_storage(root)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("name", ["AWS_ENDPOINT_URL", "S3_ENDPOINT_URIS"])
@pytest.mark.parametrize("url", ["host:9000", "s3://host", "http://host:port", "http://k:hush@h"])
def test_a_malformed_endpoint_is_refused(monkeypatch, name, url):
    monkeypatch.setenv(name, url)
    with pytest.raises(ConfigError, match=name) as caught:
        choose_endpoint(0)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("env", "urls"),
    [
        ({"S3_ENDPOINT": "http://a/"}, ["http://a"]),
        ({"S3_ENDPOINT": "http://a", "AWS_ENDPOINT_URL": "http://b"}, ["http://b"]),
        ({"S3_ENDPOINT_FILE": "list", "S3_ENDPOINT": "http://c"}, ["http://a:1", "http://b:2"]),
        ({"S3_ENDPOINT_TEMPLATE": "http://n{09...10}"}, ["http://n09", "http://n10"]),
        ({"S3_ENDPOINT_TEMPLATE": "http://{1...1}:{9...10}"}, ["http://1:9", "http://1:10"]),
    ],
)
def test_mlpstorages_variables_do_not_lead_to_amazon(monkeypatch, tmp_path, env, urls):
    (tmp_path / "list").write_text("# lab\nhttp://a:1  # first\n\nhttp://b:2\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", env)
    assert endpoints() == urls


@pytest.mark.parametrize(
    "env",
    [
        *({"S3_ENDPOINT_TEMPLATE": f"http://n{{{x}}}"} for x in ("1..2", "2...1", "0...99999999")),
        *({"S3_ENDPOINT_FILE": path} for path in ("/no/such/file", "/dev/null")),
    ],
)
def test_a_template_or_file_without_endpoints_is_refused(monkeypatch, env):
    monkeypatch.setattr("os.environ", env)
    with pytest.raises(ConfigError, match=next(iter(env))):
        endpoints()


@pytest.mark.parametrize(
    ("host", "env", "is_proxied"),
    [
        ("127.0.0.1", {}, True),
        ("127.0.0.1", {"http_proxy": None, "HTTPS_PROXY": "http://127.0.0.1:9"}, False),
        ("127.0.0.1", {"NO_PROXY": "a, 127.0.0.0/8"}, False),
        ("127.0.0.1", {"no_proxy": "*"}, True),
        ("localhost", {"no_proxy": "*"}, False),
        ("localhost", {"no_proxy": "host"}, True),
    ],
)
def test_a_proxy_is_named_just_when_s3dlio_uses_it(
    s3_server, s3_root, monkeypatch, host, env, is_proxied
):
    endpoint = s3_server.endpoint.replace("127.0.0.1", host)
    ambient = dict.fromkeys(name for name in os.environ if name.lower().endswith("_proxy"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"127.0.0.1:{closed.getsockname()[1]}"
        env = {"AWS_ENDPOINT_URL": endpoint, "http_proxy": f"http://me:hush@{proxy}"} | env
        if is_proxied:
            message = failed_check(s3_root, ambient | s3_server.env | env)
            assert f"at {endpoint} through the proxy http://{proxy}: " in message
            assert "hush" not in message
        else:
            with storage_process(s3_root, ambient | s3_server.env | env) as run:
                run(CHECK)
            monkeypatch.setattr("os.environ", {name: text for name, text in env.items() if text})
            assert proxy_for(endpoint) == ""


def test_a_line_break_after_a_key_does_no_harm(s3_server, s3_root):
    env = {name: value + "\n" * ("KEY" in name) for name, value in s3_server.env.items()}
    with storage_process(s3_root, env) as run:
        assert run("storage.write('file', [b'abc'])") == 3


def test_a_part_size_that_s3_refuses_is_refused_first(s3_server, s3_root):
    env = s3_server.env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "1"}
    with storage_process(s3_root, env) as run, pytest.raises(ConfigError, match="from 5 to"):
        run(CHECK)
