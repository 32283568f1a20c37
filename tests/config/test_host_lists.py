import pytest

from raydlio.config.hosts import HostSlots, file_entries, parse_hosts, read_hostfile
from raydlio.errors import ConfigError


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("b,a", {"b": None, "a": None}),
        (" a:5, b:4,", {"a": 5, "b": 4}),
        (["a:5 b", "c"], {"a": 5, "b": None, "c": None}),
        ("a,b,A,b:2", {"a": 2, "b": 3}),
        ("[::1]:2 fe80::1 10.0.0.1:3", {"::1": 2, "fe80::1": None, "10.0.0.1": 3}),
        ("me@a.lab:2,me@[::1]", {"me@a.lab": 2, "me@::1": None}),
        ("ray.io/group=io:8", {"ray.io/group=io": 8}),
        ("a:0,b:2", {"b": 2}),
        ([], {}),
    ],
)
def test_hosts_keep_their_order_and_slots(given, expected):
    assert parse_hosts(given) == tuple(HostSlots(*host) for host in expected.items())


@pytest.mark.parametrize(
    "given",
    ["", "-v", "me@-v", "a;b", "$(a)", "a|b", "a:0", "a:", "a:x", "[a]", "n[1-4]", "a slots=2"],
)
def test_what_is_not_a_host_is_refused(given):
    with pytest.raises(ConfigError):
        parse_hosts(given)


def test_a_password_in_a_host_is_not_shown():
    with pytest.raises(ConfigError, match="password") as caught:
        parse_hosts("me:hunter2@a")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_hostfile_as_people_save_it(tmp_path, encoding):
    text = (
        "a slots=2 max_slots=8\r\n\r\n# rack 2\r\n b\tSlots = 3 # x\r\nc:4\nd max-slots=5\ne\ne\nf"
    )
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert read_hostfile(tmp_path / "hosts") == parse_hosts("a:2,b:3,c:4,d:5,e:2,f")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a\nb slots=x", "line 2: the slots of b"),
        ("a\n\nb slot=2", "line 3: 'slot' after b"),
        ("a slots=4 max_slots=2", "line 1: a has more slots"),
        ("a:2 slots=3", "line 1: a has two different"),
        ("-v", "line 1: '-v' is not a host"),
        ("a:2 binding=user:0,1", "line 1: raydlio cannot honour binding= after a: .*--bind-to"),
        ("/* a\nb */\nc ifhn=c-ib", "line 3: raydlio cannot honour ifhn= after c: .*--interface"),
        ("rank 0=a slot=1", "line 1: this is a rankfile"),
        ("a\n^b", "line 2: '.b' picks from another list"),
        ("a port=65536", "line 1: the port of a"),
        ("a user=-oProxyCommand", "line 1: the user of a"),
        ("me@a user=you", "line 1: me@a has two different values of user"),
        ("a\n/* b\nc", "line 2: a comment never ends"),
        ("a slots=0", "names no host with a slot"),
        ("# nobody", "names no host"),
    ],
)
def test_a_bad_hostfile_is_refused_with_its_line(tmp_path, text, said):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(ConfigError, match=f"hosts.* {said}"):
        read_hostfile(tmp_path / "hosts")


def test_the_keys_and_comments_of_both_launchers(tmp_path):
    (tmp_path / "hosts").write_text(
        "a port=2222 slots=1 // rack 1\n/* b\nc */\nd User-Name=me count=2 cpu-max=3\n"
        "e:2 user=you\nf slots=0\nssh://me@[::1]:22:4 # not /* a comment's start\n"
    )
    hosts = read_hostfile(tmp_path / "hosts")
    assert hosts == (
        HostSlots("a", 1, port=2222),
        HostSlots("me@d", 2),
        HostSlots("you@e", 2),
        HostSlots("me@::1", 4, port=22),
    )
    assert [each.max_slots for each in file_entries(tmp_path / "hosts")] == [None, 3, None, None]
    assert parse_hosts([f"{host.login}:{host.slots}" for host in hosts]) == hosts


@pytest.mark.parametrize(
    ("given", "said"),
    [("a:auto", "only mpirun and exec count"), ("ssh://a:22,ssh://A:23", "two different ports")],
)
def test_what_a_benchmark_cannot_use_is_named(given, said):
    with pytest.raises(ConfigError, match=said):
        parse_hosts(given)
