"""The words of mlpstorage's commands, and those of its commands that raydlio lacks."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.errors import UsageError

MODES = ("closed", "open", "whatif")

_LISTING = "Each run's folder holds its settings, and `reports reportgen` lists the runs."
_SUBMITTING = "Use mlpstorage for that: raydlio makes no official submission."

LACKING = {
    "vectordb": "Use mlpstorage for vector databases.",
    "history": _LISTING,
    "runs": _LISTING,
    "lockfile": "Each result.json records the versions that the run used.",
    "rules-coverage": _SUBMITTING,
    "submit": _SUBMITTING,
}


@dataclass(frozen=True, kw_only=True)
class CommandWords:
    """The words of a command that are no flags, as in `closed training unet3d run file`."""

    mode: str | None
    """None in v2."""
    benchmark: str
    verb: str
    protocol: str | None

    @property
    def is_training(self) -> bool:
        return self.benchmark == "training"


def refuse_lacking(name: str) -> None:
    if name in LACKING:
        raise UsageError(f"raydlio has no `{name}` command", LACKING[name])
