"""Which libraries a node is found to lack."""

import platform
from importlib.metadata import version

from raydlio.launch.supply import bundle, node
from raydlio.launch.supply.hosts import described


def library(version, *requires, python=""):
    return {"version": version, "python": python, "requires": list(requires)}


def test_a_node_with_this_very_raydlio_lacks_nothing(tmp_path):
    survey = node.survey(bundle.needs(), str(tmp_path))
    assert (survey["code"], survey["libraries"], survey["lacks"]) == ("", "", [])
    assert node.survey(bundle.needs() | {"digest": "edited"}, str(tmp_path))["code"]


def test_only_what_is_missing_or_too_old_is_installed_and_never_ray(tmp_path):
    needs = bundle.needs() | {
        "requires": ["ray>=99", "numpy>=2", "PyYAML>=99", "rich[more]", "absent", "newer>=1"],
        "libraries": {
            "numpy": library("99.0"),
            "pyyaml": library("99.1"),
            "rich": library(version("rich"), 'its-extra; extra == "more"', 'no; extra == "other"'),
            "its-extra": library("3"),
            "absent": library("1.5", "below>=2", "requests", 'old; python_version < "3"'),
            "newer": library("7", python=f">{platform.python_version()}"),
        },
    }
    lacks = node.survey(needs, str(tmp_path))["lacks"]
    assert lacks == ["absent==1.5", "below>=2", "its-extra==3", "newer>=1", "pyyaml==99.1"]


def test_a_users_runtime_env_is_described_without_its_secrets():
    runtime_env = {
        "pip": {
            "packages": ["torch==2", "--index-url=https://me:hush@x/", "https://x/a.whl?sig=hush"]
        },
        "working_dir": "gcs://_ray_pkg_1.zip",
        "env_vars": {"A": "hush"},
    }
    assert described(runtime_env) == "pip: torch==2 a.whl; working_dir"
    assert described({"env_vars": {"A": "b"}}) == ""
