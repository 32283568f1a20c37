"""What a job is to do: a call, with the files and the variables that it needs from this machine."""

from __future__ import annotations

import fnmatch
import io
import json
import os
import pickle
import re
import stat
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import IO, Any, NamedTuple

from raydlio.config.environment import Environment, is_storage_variable, read_env_file
from raydlio.config.masking import MASK, userinfo_in
from raydlio.config.origin import Used, at_origin
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.launch.jobs.parcel import PROTOCOL
from raydlio.launch.options import Launch
from raydlio.units import GIB, format_bytes

ORDER_FILE, SEALED_FILE = "order", "order.sealed"

_MOST_INPUT_BYTES = GIB  # Before they are compressed.
# They change what a command means, so it must see the same ones in the job.
_OF_THE_COMMAND = ("MLPSTORAGE_", "MLPERF_", "STORAGE_URI_SCHEME", "MPIEXEC_TIMEOUT")
_OF_MPI = ("OMPI_MCA_", "PMIX_MCA_", "PRTE_MCA_")
# The job's driver would not work with this machine's values.
_HEADS_OWN = re.compile(r"PATH|HOME|TMPDIR|PYTHON\w*|LD_\w+|RAY_\w+")
_NAMES_A_FILE = re.compile(r"FILE|PROFILE|BUNDLE|METADATA|CREDENTIALS")
_SECRET_LIKE = re.compile(
    r"(?i)(secret|passw|passphrase|pwd|token(?!s)|credential|auth|sig|key(_id)?)\w*['\"]?\s*[:=](?!\s*None\b)"
)


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    keywords: Mapping[str, Any] = {}
    is_command: bool = False


class File(NamedTuple):
    content: bytes
    is_program: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Order:
    call: bytes
    """Pickled apart, since opening it may import a loader from among the `files`."""
    python: str | None
    """The only Python that can open it, if it holds a function's own code."""
    working_dir: str
    home: str
    import_path: tuple[str, ...] = ()
    files: dict[str, File] = field(default_factory=dict)
    programs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    continued: dict[str, bytes] = field(default_factory=dict)
    stdin: bytes = b""
    notes: tuple[str, ...]
    began: datetime
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the user asked to send."""
    defaults: dict[str, str] = field(default_factory=dict)
    """This machine's settings of the storage, for a head that has none."""
    secrets: dict[str, str] = field(default_factory=dict)
    """Further values that the job is to keep out of its log."""
    may_hold_secret: bool = True


def make_order(
    call: Call, used: Used, launch: Launch, workload: Workload | None, note: Callable[[str], None]
) -> Order:
    env_files = {at_origin(each) for each in (launch.env_file, ".env") if each}
    from_file = _file_variables(launch.env_file or ".env")
    variables = _asked_for(launch, used, from_file)
    defaults = _storage_settings(from_file, variables, note)
    programs = tuple(used.programs or ())
    named = dict.fromkeys(each for each in used.inputs if each not in env_files)
    files = _read([*filter(os.path.exists, named), *programs])
    if launch.env_file and os.path.isfile(path := at_origin(launch.env_file)):
        files.setdefault(path, _without_values(from_file))
    pickled, has_code = _pickled(call)
    shown = (*call.arguments, *call.keywords.items(), workload)
    texts = [
        *(repr(each.to_dict() if isinstance(each, Workload) else each) for each in shown),
        *(file.content.decode(errors="replace") for file in files.values()),
    ]
    runs_users_code = has_code or used.programs is not None or any(n.endswith(".py") for n in files)
    return Order(
        call=pickled,
        python=python_release() if has_code else None,
        working_dir=at_origin("."),
        home=os.path.expanduser("~"),
        import_path=tuple(at_origin(each or ".") for each in sys.path),
        files=files,
        programs=programs,
        outputs=tuple(dict.fromkeys(used.outputs)),
        continued={path: Path(path).read_bytes() for path in used.continued},
        stdin=_input_of(used.stdin, note),
        notes=tuple(used.notes),
        began=used.began,
        variables=variables,
        defaults=defaults,
        secrets=_written_out(launch.env),
        may_hold_secret=bool(variables or launch.env or runs_users_code)
        or any(_SECRET_LIKE.search(text) or userinfo_in(text) for text in texts),
    )


def python_release() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _file_variables(path: str | os.PathLike[str]) -> dict[str, str]:
    """A file that is not here may be on the head."""
    values = read_env_file(path) if os.path.isfile(at_origin(path)) else {}
    return {name: os.environ.get(name) or value for name, value in values.items()}


def _without_values(from_file: Mapping[str, str]) -> File:
    """An environment file for the head's disk. The order's variables outrank its values."""
    values = {
        name: value if _HEADS_OWN.fullmatch(name) or not value else MASK
        for name, value in from_file.items()
    }
    lines = (f"{name}={json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())
    return File("".join(lines).encode(), False)


def _asked_for(launch: Launch, used: Used, from_file: Mapping[str, str]) -> dict[str, str]:
    """`-x NAME` takes the head's value if there is none here."""
    words = [launch.env] if isinstance(launch.env, str) else launch.env
    patterns = [] if isinstance(words, Mapping) else [word for word in words if "=" not in word]
    prefixes = (*_OF_THE_COMMAND, *(_OF_MPI if used.programs is not None else ()))
    patterns += (*used.variables, *(f"{prefix}*" for prefix in prefixes))
    known = {**os.environ, **from_file}
    names = [name for pattern in patterns for name in fnmatch.filter(known, pattern)]
    names += from_file if launch.env_file else ()
    return {name: known[name] for name in names if not _HEADS_OWN.fullmatch(name)}


def _written_out(exports: Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(exports, Mapping):
        return {str(name): str(value) for name, value in exports.items()}
    words = [exports] if isinstance(exports, str) else exports
    return {word.partition("=")[0]: word.partition("=")[2] for word in words if "=" in word}


def _storage_settings(
    from_file: Mapping[str, str], sent: Mapping[str, str], note: Callable[[str], None]
) -> dict[str, str]:
    known = {**os.environ, **from_file}
    own = Environment({n: v for n, v in known.items() if is_storage_variable(n) and v})
    shown = own.masked()
    keys = [name for name, value in own.values.items() if re.search(r"KEY|TOKEN|SECRET", name)]
    if keys and not sent.keys() & keys:
        flags = " ".join(f"-x {name}" for name in keys)
        how = "--env-file .env" if from_file.keys() >= set(keys) else flags
        note(f"note: the job uses the cluster's credentials. To send this machine's, add {how}")
    return {
        name: value
        for name, value in own.values.items()
        if shown[name] == value and not _NAMES_A_FILE.search(name)
    }


def _read(paths: Iterable[str]) -> dict[str, File]:
    files, size_bytes = {}, 0
    for path in paths:
        if not os.path.isfile(path):
            raise UsageError(
                f"{path} is no plain file, so it cannot go with a Ray job",
                "Save its content in a file, and name that.",
            )
        if (size_bytes := size_bytes + os.path.getsize(path)) > _MOST_INPUT_BYTES:
            raise too_large(path)
        try:
            files[path] = File(Path(path).read_bytes(), os.access(path, os.X_OK))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}", "Check its mode.") from None
    return files


def too_large(path: str) -> UsageError:
    return UsageError(
        f"{path} ({format_bytes(os.path.getsize(path))}) is too large to go with a Ray job",
        "Ray takes 100 MiB, compressed. Use a part of it, or run the command on the head.",
    )


def _input_of(stdin: IO[Any] | bytes | None, note: Callable[[str], None]) -> bytes:
    if stdin is None or isinstance(stdin, bytes):
        return stdin or b""
    try:
        mode = os.fstat(stdin.fileno()).st_mode
    except io.UnsupportedOperation:  # It is in memory.
        mode = stat.S_IFREG
    except (OSError, ValueError):
        return b""
    if stat.S_ISFIFO(mode):
        note("note: a Ray job gets no input from a pipe. For input, use `< FILE`")
    content = stdin.read(_MOST_INPUT_BYTES) if stat.S_ISREG(mode) else b""
    return content.encode() if isinstance(content, str) else content


def _pickled(call: Call) -> tuple[bytes, bool]:
    """And whether that took a function's code, as one of a script or a notebook does."""
    if call.is_command:
        return pickle.dumps(call, PROTOCOL), False

    class Portable(import_module("ray.cloudpickle").Pickler):  # type: ignore[misc]
        has_code = False

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, os.PathLike):  # Python 3.13 has moved these classes.
                return str, (os.fspath(value),)
            reduced = super().reducer_override(value)
            self.has_code |= reduced is not NotImplemented
            return reduced

    try:
        (pickler := Portable(content := io.BytesIO(), PROTOCOL)).dump(call)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"an argument cannot be sent to a Ray job: {error}",
            "Give plain values, and a loader that opens what it needs when it is called.",
        ) from None
    return content.getvalue(), pickler.has_code
