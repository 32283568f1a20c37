"""Tasks on nodes that may lack raydlio, and the installing of libraries there.

A job's head runs this before it has those libraries itself, so it imports none of them.
"""

from __future__ import annotations

import re
import shlex
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydlio.config.masking import strip_userinfo
from raydlio.errors import ClusterError
from raydlio.launch.cluster.monitor import ask_ray, while_connected
from raydlio.launch.supply import node
from raydlio.launch.supply.node import Survey
from raydlio.launch.waits import WaitLines, driver_wait
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted

INSTALL_TIMEOUT_S = 600.0
"""Ray's own limit on a runtime_env. A longer --startup-timeout raises it."""
_POLL_S = 0.25
_NO_INDEX = re.compile(r"NewConnectionError|ConnectTimeoutError|ProxyError|versions: none")

cloudpickle.register_pickle_by_value(node)


class NodeGoneError(ClusterError):
    node_id = ""


@dataclass(frozen=True)
class Nodes:
    names: Mapping[str, str]
    """By Ray's ids."""
    observer: Observer
    timeout_s: float
    is_cancelled: Callable[[], bool] = lambda: False

    def run(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Sequence[Any]],
        stage: str,
        *,
        runtime_envs: Mapping[str, Any] = {},
        timeout_s: float | None = None,
    ) -> dict[str, Any]:
        """Call it on each node that `arguments` has. A failed runtime_env comes as the answer."""
        task: Any = ray.remote(num_cpus=0, max_retries=0)(function)

        def start(node_id: str) -> Any:
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            options = task.options(scheduling_strategy=there, runtime_env=runtime_envs.get(node_id))
            return options.remote(*arguments[node_id])

        calls = ask_ray(lambda: {start(each): each for each in while_connected(arguments)})
        answers: dict[str, Any] = {}
        moved_at, lines, limit_s = time.monotonic(), WaitLines(), timeout_s or self.timeout_s
        while calls:
            self.observer.progress(Progress(stage, len(answers), len(arguments), "hosts"))
            for call, answer in ask_ray(partial(_ended, list(calls))):
                node_id, moved_at = calls.pop(call), time.monotonic()
                answers[node_id] = self._checked(node_id, answer)
            if self.is_cancelled():
                raise KeyboardInterrupt
            hosts = named([self.names[each] for each in calls.values()]) if calls else ""
            lines.tell(self.observer, driver_wait(moved_at, f"{hosts}: {stage}"))
            if time.monotonic() - moved_at > limit_s:
                raise ClusterError(
                    f"no answer from {hosts} after {limit_s:g} s of {stage}",
                    "Check Ray's logs there, and that this machine reaches their ports; or raise "
                    "--startup-timeout.",
                )
        return answers

    def install(self, surveys: Mapping[str, Survey], wheels: Sequence[Path]) -> None:
        """Fill each node's folder of libraries, from `wheels` if there are any.

        pip puts them in that folder and not in the runtime_env's own. So the cluster's Python stays
        as it is, and Ray cannot drop them from its cache during a run.
        """
        lacks = sorted({each for survey in surveys.values() for each in survey["lacks"]})
        self.observer.note(
            f"installing on {named([self.names[each] for each in surveys])}, for as long as the "
            f"cluster lives: {' '.join(lacks)}"
        )
        timeout_s = max(INSTALL_TIMEOUT_S, self.timeout_s)
        for wheel in wheels:
            content = ask_ray(partial(ray.put, wheel.read_bytes()))
            places = {i: (content, f"{_wheels(s)}/{wheel.name}") for i, s in surveys.items()}
            self.run(node.store, places, "sending wheels", timeout_s=timeout_s)
        staged = {i: f"{survey['libraries']}.{i[:12]}" for i, survey in surveys.items()}
        answers = self.run(
            node.publish,
            {i: (staged[i], survey["libraries"]) for i, survey in surveys.items()},
            f"installing {counted(len(lacks), 'package')}",
            runtime_envs={
                i: _with_pip(survey, staged[i], bool(wheels), timeout_s)
                for i, survey in surveys.items()
            },
            timeout_s=timeout_s + 30,  # So that Ray's error comes first.
        )
        for node_id, answer in answers.items():
            if answer:
                raise install_error(
                    self.names[node_id], surveys[node_id], str(answer), bool(wheels)
                )

    def _checked(self, node_id: str, answer: Any) -> Any:
        name = self.names[node_id]
        if isinstance(answer, RayTaskError):
            raise ClusterError(
                f"cannot put raydlio on {name}: {answer.cause!r}",
                "Check the free space and the permissions of Ray's temporary folder there.",
            )
        if isinstance(answer, RayError) and not isinstance(answer, RuntimeEnvSetupError):
            error = NodeGoneError(
                f"{name} was lost before its ranks had started: {last_words(str(answer))}",
                "See `ray status`.",
            )
            error.node_id = node_id
            raise error
        return answer


def install_error(name: str, survey: Survey, said: str, has_wheels: bool) -> ClusterError:
    machine = survey["machine"]
    download = [
        *("pip", "download", "--dest", "wheels", "--no-deps", "--only-binary", ":all:"),
        *("--python-version", survey["python"]),
        *(f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_28", "_2_34")),
        *survey["lacks"],
    ]
    route = f"Get them here, then add `--wheels wheels` to the command:\n  {shlex.join(download)}"
    what = f"{counted(len(survey['lacks']), 'package')} that raydlio needs"
    if has_wheels:
        return ClusterError(f"--wheels does not serve {name}: {last_words(said)}", route)
    if _NO_INDEX.search(said):
        return ClusterError(f"{name} lacks {what}, and reaches no package index for them", route)
    if "No module named pip" in said:
        route = "Ray installs with pip: run `python -m ensurepip` in the Python that runs Ray."
    return ClusterError(f"{name} cannot install {what}: {last_words(said)}", route)


def last_words(said: str) -> str:
    """Of a failed install, whose cause comes after Ray's traceback."""
    lines = [line.strip() for line in said.splitlines() if line.strip()]
    cause = [line for line in lines if line.startswith("ERROR:")] or lines
    return textwrap.shorten(strip_userinfo(cause[-1] if cause else "no cause is given"), 400)


def _wheels(survey: Survey) -> str:
    return str(Path(survey["libraries"]).with_name("wheels"))


def _with_pip(survey: Survey, target: str, has_wheels: bool, timeout_s: float) -> dict[str, Any]:
    options = ["--target", target, "--upgrade", "--no-deps", "--no-compile"]
    options += ["--disable-pip-version-check", "--only-binary", ":all:", "--retries", "2"]
    if has_wheels:
        options += ["--no-index", "--find-links", _wheels(survey)]
    return {
        "pip": {"packages": survey["lacks"], "pip_install_options": options},
        "config": {"setup_timeout_seconds": int(timeout_s)},
    }


def _ended(calls: list[Any]) -> list[tuple[Any, Any]]:
    found = []
    for call in while_connected(ray.wait(calls, num_returns=len(calls), timeout=_POLL_S)[0]):
        try:
            found.append((call, ray.get(call, timeout=60)))
        except RayError as error:
            found.append((call, error))
    return found
