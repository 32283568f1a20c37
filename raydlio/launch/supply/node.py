"""What runs on a node that may have Ray and nothing else.

It travels by value, so it imports only the standard library and `packaging`, which Ray needs too.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import io
import os
import platform
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name


class Library(TypedDict):
    version: str
    python: str
    """The versions of Python that it runs on."""
    requires: list[str]


class Needs(TypedDict):
    digest: str
    """Of the `packages`' files."""
    packages: dict[str, str]
    """raydlio and its plug-ins: each one's top module, and the name of its distribution."""
    requires: list[str]
    libraries: dict[str, Library]
    """As they are where the user started raydlio."""


class Survey(TypedDict):
    disk: str
    """The same for nodes that share their folders."""
    python: str
    machine: str
    code: str
    """The folder for raydlio. Empty if the node's Python has this very one."""
    libraries: str
    """The folder for what it `lacks`. Empty if that is nothing."""
    lacks: list[str]
    ready: list[str]
    """Those of the two folders that have been filled."""
    python_path: str
    is_low_priority: bool
    """Whether its workers run at a niceness that they may not undo."""


def survey(needs: Needs, folder: str) -> Survey:
    """`folder` is raydlio's own, and lasts as long as Ray's session."""
    os.makedirs(folder, exist_ok=True)
    lacks, status = _lacking(needs), os.stat(folder)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    lacks_digest = hashlib.sha256(" ".join([sys.version, *lacks]).encode()).hexdigest()[:16]
    code = "" if _has_code(needs) else f"{folder}/code-{needs['digest']}"
    libraries = f"{folder}/libraries-{lacks_digest}" if lacks else ""
    return Survey(
        disk=f"{boot} {status.st_dev} {status.st_ino} {libraries} {code}",
        python=platform.python_version(),
        machine=platform.machine(),
        code=code,
        libraries=libraries,
        lacks=lacks,
        ready=[each for each in (code, libraries) if each and os.path.isdir(each)],
        python_path=os.environ.get("PYTHONPATH", ""),
        is_low_priority=_is_low_priority(),
    )


def survey_from_ray(needs: Needs, name: str) -> Survey:
    return survey(needs, os.path.join(_session_folder(), name))


def store_in_logs(files: dict[str, bytes]) -> None:
    for name, content in files.items():
        store(content, os.path.join(_session_folder(), "logs", name))


def unpack(archive: bytes, folder: str) -> None:
    staged = tempfile.mkdtemp(dir=os.path.dirname(folder))
    zipfile.ZipFile(io.BytesIO(archive)).extractall(staged)
    publish(staged, folder)


def store(content: bytes, path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(staged := f"{path}.{os.getpid()}").write_bytes(content)
    os.replace(staged, path)


def publish(staged: str, folder: str) -> None:
    """All at once, since another job may be doing the same."""
    try:
        os.rename(staged, folder)
    except OSError:
        if not os.path.isdir(folder):
            raise
        shutil.rmtree(staged, ignore_errors=True)


def files_of(module: str) -> Iterator[tuple[str, Path]]:
    """Each with its name in an archive. Hidden files, such as a .env, are no part of a package."""
    spec = importlib.util.find_spec(module)
    if not spec or not spec.origin:
        return
    top = Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)
    for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
        parts = path.relative_to(top.parent).parts
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in parts):
            yield "/".join(parts), path


def digest_of(modules: list[str]) -> str:
    digest = hashlib.sha256()
    for name, path in (each for module in sorted(modules) for each in files_of(module)):
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def applies(requirement: Requirement, extras: set[str]) -> bool:
    marker = requirement.marker
    return not marker or any(marker.evaluate({"extra": extra}) for extra in {"", *extras})


def _session_folder() -> str:
    import ray

    context = ray.get_runtime_context()
    return os.path.realpath(os.path.join(context.get_temp_dir(), context.get_session_name()))


def _is_low_priority() -> bool:
    niceness = os.getpriority(os.PRIO_PROCESS, 0)
    try:
        os.setpriority(os.PRIO_PROCESS, 0, min(0, niceness))
    except PermissionError:
        return True
    os.setpriority(os.PRIO_PROCESS, 0, niceness)
    return False


def _has_code(needs: Needs) -> bool:
    is_installed = all(map(_version, needs["packages"].values()))
    return is_installed and digest_of(list(needs["packages"])) == needs["digest"]


def _lacking(needs: Needs) -> list[str]:
    """As requirements for pip. A library that the node has, in a version that serves, stays."""
    lacks: dict[str, str] = {}
    waiting = [(text, set[str]()) for text in needs["requires"]]
    seen: set[tuple[str, ...]] = set()
    while waiting:
        text, extras = waiting.pop()
        name = canonicalize_name((wanted := Requirement(text)).name)
        if name == "ray" or name in needs["packages"].values() or not applies(wanted, extras):
            continue
        library, version = needs["libraries"].get(name), _version(name)
        if not (version and wanted.specifier.contains(version, prereleases=True)):
            fits = library and platform.python_version() in SpecifierSet(library["python"])
            pin = f"=={library['version']}" if library and fits else wanted.specifier
            lacks[name] = f"{name}{pin}"
        if library and (name in lacks or wanted.extras) and (name, *wanted.extras) not in seen:
            seen.add((name, *wanted.extras))
            waiting += ((each, set(wanted.extras)) for each in library["requires"])
    return sorted(lacks.values())


def _version(name: str) -> str | None:
    # The copies that Ray carries are found only by a process that has imported Ray.
    path = [each for each in sys.path if "thirdparty_files" not in each]
    found = importlib.metadata.distributions(name=name, path=path)
    return next((each.version for each in found), None)
