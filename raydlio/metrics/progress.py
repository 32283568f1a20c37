"""How a job tells whoever is watching where it is."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    label: str
    """What is under way, such as `epoch 2/5`. A new label ends the stage before it."""
    done: int = 0
    total: int = 0
    """0 if the stage's length is not known."""
    unit: str = ""
    moved_bytes: int = 0
    au_percent: float | None = None
    """Of the stage so far, if it has steps."""
    silent_s: float = 0.0
    """The longest that a rank's requests have now been waiting with no answer."""


class Observer:
    """Ignores everything. Subclass it to follow a job."""

    def progress(self, progress: Progress) -> None:
        """Called when a stage begins, about once a second during it, and when it ends."""

    def note(self, text: str) -> None:
        """One line that the user should know. It may come from any thread."""


def wait_line(text: str) -> str:
    """The time of day finds the moment in the storage's own logs."""
    return f"waiting at {time.strftime('%H:%M:%S')}: {text}"
