"""The driver of a Ray job that raydlio submitted. It carries out the order that came with it."""

from __future__ import annotations

import io
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from raydlio.config import origin
from raydlio.config.environment import is_storage_variable
from raydlio.errors import ClusterError, Interrupted, RaydlioError, RunError, UsageError
from raydlio.launch.jobs import parcel
from raydlio.launch.jobs.order import ORDER_FILE, SEALED_FILE, Call, Order, python_release
from raydlio.launch.jobs.outbox import KEY, Outbox
from raydlio.launch.jobs.parcel import Ended
from raydlio.launch.signals import deferred, interruptible
from raydlio.output import printing
from raydlio.results.folder import remove_if_empty
from raydlio.runner.job_relay import JobRelay

if TYPE_CHECKING:
    from raydlio.launch.jobs.sealing import Seal

_KEY_S = 120.0
_guards: list[subprocess.Popen[bytes]] = []
_ALIKE = ("ENDPOINT", "REGION")  # Several variables say each, so all come from one machine.


def main() -> int:
    outbox = Outbox.of_this_job()
    assert outbox
    relay, shown = JobRelay(outbox), []
    root = os.path.realpath(tempfile.mkdtemp(prefix="raydlio-job-"))
    value, error, is_command = None, None, False
    try:
        with interruptible():
            order, seal = _received(outbox)
            outputs = _mirror(order, outbox, root).outputs.values()
            overruled = take_variables(order.variables, order.defaults)
            relay.take_over(order.variables | order.secrets, seal)
            outbox.tell(began={"inputs": root, "outputs": list(outputs)})
            if flags := " ".join(f"-x {name}" for name in overruled):
                relay.note(f"note: the head's storage settings hold. For this machine's: {flags}")
            call = _opened(order)
            is_command = call.is_command
            printing.divert(lambda value, text: shown.append((value, text)))
            value = call.function(*call.arguments, **call.keywords)
    except (Exception, KeyboardInterrupt) as ending:
        error = _reportable(ending, relay.redact)
    with deferred():
        _remove_inputs(root)
        relay.mask_saved_output()
        for text in (*(text for _, text in shown), *([_last_words(error)] if error else [])):
            relay.log(f"{text}\n")
        ended = Ended(value=value, error=error, shown=tuple(shown), is_command=is_command)
        outbox.end(parcel.pack(ended, [root, str(outbox.folder)]))
    return error.exit_status if error else int(value or 0) if is_command else 0


def _last_words(error: RaydlioError | Interrupted) -> str:
    return f"error: {error}" if isinstance(error, RaydlioError) else str(error) or "interrupted"


def _received(outbox: Outbox) -> tuple[Order, Seal | None]:
    seal = _await_key(outbox) if os.path.exists(SEALED_FILE) else None
    content = seal.open(Path(SEALED_FILE).read_bytes()) if seal else Path(ORDER_FILE).read_bytes()
    return pickle.loads(zlib.decompress(content)), seal


def _await_key(outbox: Outbox) -> Seal:
    from raydlio.launch.jobs.sealing import Recipient

    recipient, path = Recipient(), outbox.folder / KEY
    outbox.tell(key_wanted={"recipient": recipient.public, "path": str(path)})
    deadline = time.monotonic() + _KEY_S
    while not (path.exists() and (key := path.read_text()).endswith("\n")):
        if time.monotonic() > deadline:
            raise ClusterError(
                f"the job's order is sealed, and its key has not come in {_KEY_S:g} s",
                "Submit it again, and let the command run until the job has begun.",
            )
        time.sleep(0.05)
    path.unlink()
    return recipient.seal_of(key)


def _remove_inputs(root: str) -> None:
    """A program may have run in this folder, and what it wrote there stays."""
    if not (mirror := origin.mirror) or not mirror.programs:
        shutil.rmtree(root, ignore_errors=True)
        return
    for path in mirror.inputs:
        Path(root + path).unlink(missing_ok=True)
    remove_if_empty([folder for folder, _, _ in os.walk(root, topdown=False)])


def _mirror(order: Order, outbox: Outbox, root: str) -> origin.Mirror:
    """Lays out the order's files, and makes this process see them as the user's did."""
    if not order.programs:
        _remove_if_killed(root)
    for path, file in order.files.items():
        _write(copy := Path(root + path), file.content)
        copy.chmod(0o700 if file.is_program else 0o600)
    os.makedirs(root + order.working_dir, exist_ok=True)
    os.chdir(root + order.working_dir)
    sys.path += filter(os.path.isdir, (root + folder for folder in order.import_path))
    outputs = {path: str(outbox.new_output(os.path.basename(path))) for path in order.outputs}
    origin.mirror = origin.Mirror(
        root, order.home, outputs, tuple(order.files), order.programs, order.notes, order.began
    )
    for path, content in order.continued.items():
        _write(Path(origin.output_path(path)), content)
    if order.stdin:
        sys.stdin = io.TextIOWrapper(io.BytesIO(order.stdin))
    return origin.mirror


def _remove_if_killed(root: str) -> None:
    """The files may hold a secret. The shell's input closes when this process ends."""
    script = 'trap "" TERM INT HUP; read -r _; rm -rf -- "$0"'
    _guards.append(
        subprocess.Popen(
            ["sh", "-c", script, root], stdin=subprocess.PIPE, start_new_session=True, cwd="/"
        )
    )


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _opened(order: Order) -> Call:
    if order.python not in (None, python_release()):
        raise UsageError(
            f"a function of Python {order.python} cannot run on the cluster's {python_release()}",
            'Put the loader in a file, and give it as "FILE.py:FUNCTION".',
        )
    try:
        call: Call = pickle.loads(order.call)
    except ImportError as error:
        raise UsageError(
            f"the head cannot import what the call refers to: {error}",
            'Give a loader as "FILE.py:FUNCTION", which only the ranks import.',
        ) from None
    return call


def _reportable(ending: BaseException, redact: Callable[[str], str]) -> RaydlioError | Interrupted:
    if isinstance(ending, RaydlioError | Interrupted):
        return ending
    if isinstance(ending, KeyboardInterrupt):
        return Interrupted()
    hint = f"This is a fault in raydlio or in a plug-in:\n{traceback.format_exc()}".rstrip()
    error = RunError(f"unexpected error in the job's driver: {type(ending).__name__}", redact(hint))
    error.result = getattr(ending, "result", None)
    return error


def take_variables(variables: Mapping[str, str], defaults: Mapping[str, str]) -> list[str]:
    """Returns the names of those `defaults` that the head's own settings contradict."""
    own = {name: text for name, text in os.environ.items() if is_storage_variable(name) and text}
    overruled = []
    for name, value in defaults.items():
        word = next((word for word in _ALIKE if word in name), name)
        rivals = [own[each] for each in own if word in each and "METADATA" not in each]
        if not rivals:
            os.environ[name] = value
        elif value not in rivals and name not in variables:
            overruled.append(name)
    if "AWS_ACCESS_KEY_ID" in variables:  # These would belong to the head's key.
        for name in ("AWS_SESSION_TOKEN", "AWS_PROFILE"):
            os.environ.pop(name, None)
    os.environ.update(variables)
    return overruled


if __name__ == "__main__":
    os._exit(main())  # Ray's own farewells would only keep the user waiting.
