"""Readies a run's hosts on a cluster that raydlio did not start."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import ray

from raydlio.config.masking import strip_userinfo
from raydlio.errors import ClusterError
from raydlio.launch.cluster.monitor import ask_ray
from raydlio.launch.cluster.node_spec import OWN_HEAD_LABEL
from raydlio.launch.cluster.placement import Node
from raydlio.launch.options import Launch
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.supply import SUPPLY_FOLDER, bundle, node
from raydlio.launch.supply.installing import INSTALL_TIMEOUT_S, NodeGoneError, Nodes, last_words
from raydlio.launch.supply.node import Survey
from raydlio.metrics.progress import Observer

_INSTALLED_BY_RAY = ("pip", "uv", "conda", "py_modules", "working_dir", "image_uri")

_supplied: dict[tuple[str, str], dict[str, Any] | None] = {}
"""By the ids of this driver's job and of the node."""


def supply_hosts(
    nodes: Sequence[Node], launch: Launch, observer: Observer
) -> list[dict[str, Any] | None]:
    """The runtime_env with which each node's workers can import this very raydlio, if they need
    one. Each node is asked once in a connection's life."""
    job = ray.get_runtime_context().get_job_id()
    new = {each.id: each.name for each in nodes if (job, each.id) not in _supplied}
    if new and not any(OWN_HEAD_LABEL in each["Labels"] for each in ask_ray(ray.nodes)):
        try:
            surveys = _supply(
                Nodes(new, observer, launch.startup_timeout, launch.cancel.is_set), launch
            )
        except NodeGoneError as error:
            lost = LostError(error.message, error.hint)
            lost.node_ids = frozenset([error.node_id])
            raise lost from None
        _supplied.update({(job, each): _runtime_env(survey) for each, survey in surveys.items()})
    return [_supplied.get((job, each.id)) for each in nodes]


def described(runtime_env: Mapping[str, Any]) -> str:
    """What Ray installs for it. Empty if nothing."""
    parts = []
    for key in (key for key in _INSTALLED_BY_RAY if runtime_env.get(key)):
        value = runtime_env[key]
        value = value.get("packages", ()) if isinstance(value, Mapping) else value
        words = (
            strip_userinfo(str(each)) for each in ([value] if isinstance(value, str) else value)
        )
        # A URL may be signed, and Ray names an uploaded folder by a hash.
        names = (re.sub(r"\?.*", "", word).rpartition("/")[2] for word in words)
        listed = " ".join(name for name in names if not name.startswith(("_ray_pkg_", "-")))
        parts.append(f"{key}: {textwrap.shorten(listed, 80)}" if listed else key)
    return "; ".join(parts)


def _supply(nodes: Nodes, launch: Launch) -> dict[str, Survey]:
    surveys = _survey(nodes)

    def one_for_each_disk(folder: str) -> dict[str, Survey]:
        wanting = {
            survey["disk"]: node_id
            for node_id, survey in surveys.items()
            if survey[folder] not in ("", *survey["ready"])  # type: ignore[literal-required]
        }
        return {node_id: surveys[node_id] for node_id in wanting.values()}

    if lack_code := one_for_each_disk("code"):
        archive = ask_ray(partial(ray.put, bundle.code_archive()))
        places = {node_id: (archive, survey["code"]) for node_id, survey in lack_code.items()}
        nodes.run(node.unpack, places, "sending raydlio")
    if lack_libraries := one_for_each_disk("libraries"):
        wheels = bundle.wheels_of_job() or (
            launch.wheels and bundle.wheels_in(os.fspath(launch.wheels))
        )
        nodes.install(lack_libraries, wheels or ())
    return surveys


def _survey(nodes: Nodes) -> dict[str, Survey]:
    """This is a driver's first task on a node, so it also waits for the driver's runtime_env."""
    own = described(ask_ray(lambda: dict(ray.get_runtime_context().runtime_env)))
    needs = ask_ray(partial(ray.put, bundle.needs()))
    surveys: dict[str, Any] = nodes.run(
        node.survey_from_ray,
        dict.fromkeys(nodes.names, (needs, SUPPLY_FOLDER)),
        f"installing the job's runtime_env ({own})" if own else "checking the hosts' Python",
        timeout_s=max(INSTALL_TIMEOUT_S + 30, nodes.timeout_s) if own else None,
    )
    for node_id, answer in surveys.items():
        if isinstance(answer, Exception):
            raise ClusterError(
                f"Ray cannot install the job's runtime_env ({own}) on {nodes.names[node_id]}: "
                f"{last_words(str(answer))}",
                "raydlio needs none on the workers: it sends them itself and its libraries.",
            )
    return surveys


def _runtime_env(survey: Survey) -> dict[str, Any] | None:
    """None where that will do, since a worker with a runtime_env starts more slowly."""
    variables = {"RAY_worker_niceness": "0"} if survey["is_low_priority"] else {}
    if survey["code"] or survey["libraries"]:
        folders = filter(None, (survey["code"], survey["libraries"], survey["python_path"]))
        variables["PYTHONPATH"] = os.pathsep.join(folders)
    return {"env_vars": variables} if variables else None
