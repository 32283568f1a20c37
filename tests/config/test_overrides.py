import pytest

from raydlio.config.overrides import parse_params
from raydlio.errors import ConfigError


@pytest.mark.parametrize(
    "words",
    [
        ["a.b=1", "c.d=x=y"],
        ["a.b", "1", "c.d", "x=y"],
        ["a.b 1", "c.d = x=y"],
        ["a.b", "=", "1", "", "c.d='x=y'"],
        ["++workload.a.b=1", "+c.d=x=y"],
        ["workload.a.b=1 c.d=x=y"],
        ["a.b=1,c.d=x=y"],
        ["a.b=0", "c.d=x=y", "a.b=1"],
    ],
)
def test_every_spelling_gives_the_same_pairs(words):
    assert parse_params(words) == {"a.b": "1", "c.d": "x=y"}


@pytest.mark.parametrize("value", ["", "-1", "[1, 2]", "/my data/x", "s3://b/p", "a,b"])
def test_a_value_keeps_its_text(value):
    assert parse_params([f"a.b={value}"]) == parse_params(["a.b", value]) == {"a.b": value}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["a.b"], "a.b has no value"),
        (["a.b", "c.d=1"], "a.b has no value"),
        (["=1"], "first parameter is not key=value"),
        (["a.key=half", "hunter2"], "after a.key is not key=value"),
    ],
)
def test_a_broken_pair_is_refused(words, said):
    with pytest.raises(ConfigError, match=said) as caught:
        parse_params(words)
    assert "hunter2" not in str(caught.value)
