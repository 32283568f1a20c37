"""Finding out which MPI library a command will load, and the libpmix that goes with it."""

from __future__ import annotations

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from raydlio.mpi.host.messages import ProgramCommand

OPEN_MPI, MPICH = "Open MPI", "MPICH"

_LIBMPI = re.compile(r"lib(mpi|mpich|mpi_cray|mpi_gnu\w*|mpi_abi)(-[0-9a-f]+)?\.so[.\d]*")
_LIBPMIX = re.compile(r"libpmix(-[0-9a-f]+)?\.so[.\d]*")
_OPEN_MPI_PART = re.compile(r"libopen-pal.*|libmpi(-[0-9a-f]+)?\.so\.[248]0.*")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_MAX_WORDS = 64
_TIMEOUT_S = 20.0
# mpi4py chooses its library when it is imported, so ask it, without initialising MPI.
_ASK_MPI4PY = (
    "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI; "
    "print(open('/proc/self/maps').read())"
)


@dataclass(frozen=True)
class MpiLibrary:
    family: str
    """OPEN_MPI, or MPICH for all that descend from it, such as Intel MPI and MVAPICH."""
    path: str
    libpmix: str | None = None
    is_guess: bool = False
    """True if the command, such as a shell script, does not show which library it loads."""

    @property
    def needs_pmix(self) -> bool:
        """Some distributions build MPICH for PMIx alone."""
        return self.family == OPEN_MPI or self.libpmix is not None

    def own_files(self) -> dict[str, str]:
        """The variables by which a library from a wheel finds its help texts and plug-ins, which
        are not where it was built to look."""
        folder = Path(self.path).resolve().parent
        if self.is_guess or not (folder.parent / "pyvenv.cfg").exists():
            return {}
        if self.family == OPEN_MPI:
            return {"OPAL_PREFIX": str(folder.parent)}
        has_providers = any(folder.glob("libfabric/*-fi.so"))
        return {"FI_PROVIDER_PATH": str(folder / "libfabric")} if has_providers else {}


def mapped_library(listing: str) -> MpiLibrary | None:
    """From a process's memory map, or from what ldd prints."""
    paths = {os.path.basename(path): path for path in re.findall(r"(?<=\s)/\S+", listing)}

    def find(pattern: re.Pattern[str]) -> str | None:
        return next((path for name, path in paths.items() if pattern.fullmatch(name)), None)

    if not (libmpi := find(_LIBMPI)):
        return None
    return MpiLibrary(OPEN_MPI if find(_OPEN_MPI_PART) else MPICH, libmpi, find(_LIBPMIX))


def find_program(word: str, command: ProgramCommand) -> str | None:
    """Look a program up as a shell in the command's folder would."""
    folders = command.variables.get("PATH", os.defpath).split(":")
    if "/" in word:
        return shutil.which(os.path.join(command.folder, word))
    return shutil.which(word, path=":".join(os.path.join(command.folder, f) for f in folders))


def find_library(command: ProgramCommand) -> MpiLibrary | None:
    """The MPI library that the program, or its interpreter, links to.

    Behind a wrapper such as `numactl` it is a guess: the library of a later word of the command, or
    else that of the Open MPI or the Python on the PATH.
    """
    words = [*command.words[:_MAX_WORDS], "ompi_info", "python3"]
    seen: set[str] = set()
    for position, word in enumerate(words):
        for program in _with_interpreters(word, command):
            if program not in seen and (library := _library_of(program, command)):
                if library.family == OPEN_MPI and not library.libpmix:
                    library = replace(library, libpmix=_libpmix_of(library.path, command))
                return replace(library, is_guess=position > 0)
            seen.add(program)
    return None


def system_libpmix(command: ProgramCommand) -> str | None:
    """Any libpmix will serve a client of the same version or an older one."""
    folders = filter(None, command.variables.get("LD_LIBRARY_PATH", "").split(":"))
    if found := _first(f"{glob.escape(folder)}/libpmix.so*" for folder in folders):
        return found
    cache = _output([shutil.which("ldconfig") or "/sbin/ldconfig", "-p"], command)
    return next(iter(re.findall(r"=> (\S+/libpmix\.so[.\d]*)$", cache, re.M)), None)


def _with_interpreters(word: str, command: ProgramCommand) -> Iterator[str]:
    if not (program := find_program(word, command)):
        return
    try:
        with open(program, "rb") as file:
            head = os.fsdecode(file.read(512))
    except OSError:
        return
    if not head.startswith("#!"):
        yield program
        return
    first, second, *_ = [*head[2:].split("\n"), ""]
    # Where the interpreter's path is long, pip writes a shell script whose second line runs it.
    for name in (first + (f" {second}" if second.startswith("'''exec'") else "")).split():
        if interpreter := find_program(name.strip("'\""), command):
            yield interpreter


def _library_of(program: str, command: ProgramCommand) -> MpiLibrary | None:
    is_python = _PYTHON.fullmatch(os.path.basename(program))
    words = [program, "-c", _ASK_MPI4PY] if is_python else ["ldd", program]
    return mapped_library(_output(words, command))


def _libpmix_of(libmpi: str, command: ProgramCommand) -> str | None:
    """Open MPI 4 loads it through a plug-in, or has a private copy that cannot serve."""
    folder = glob.escape(os.path.dirname(os.path.realpath(libmpi)))
    if plugin := _first(
        f"{folder}/{f}/mca_pmix_*x.so" for f in ("openmpi", "openmpi/lib/openmpi*")
    ):
        linked = re.findall(r"=> (\S+/libpmix\S*)", _output(["ldd", plugin], command))
        if linked:
            return str(linked[0])
    return _first([f"{folder}/libpmix.so*"]) or system_libpmix(command)


def _first(patterns: Iterable[str]) -> str | None:
    return next((path for pattern in patterns for path in sorted(glob.glob(pattern))), None)


def _output(words: list[str], command: ProgramCommand) -> str:
    try:
        done = subprocess.run(
            [shutil.which(words[0]) or words[0], *words[1:]],
            env=command.variables,
            cwd=command.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)
