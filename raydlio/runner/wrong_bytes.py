"""The driver's side of the check that generated files came back as they were written."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raydlio.errors import WrongBytesError
from raydlio.metrics.progress import Progress
from raydlio.rank import byte_check
from raydlio.rank.byte_check import Originals
from raydlio.storage.base import join_key

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


def sample_bytes(group: RankGroup, originals: Originals | None) -> None:
    """Before the ranks make their readers. None stands for the user's own data."""
    group.all(byte_check.begin, originals)


def require_right_bytes(group: RankGroup, originals: Originals | None) -> None:
    """After the timing."""
    if not originals:
        return
    findings = group.all(byte_check.check, originals, stage=Progress("checking the bytes read"))
    wrong = [(file, rank) for rank, each in enumerate(findings) for file in each.wrong]
    if not wrong:
        return
    if all(each.is_rewritten for each in findings if each.compared_files):
        group.observer.note(
            f"note: the files in {originals.location} were replaced after raydlio generated "
            "them, so their bytes are not checked"
        )
        return
    file, rank = min(wrong)
    others = len({each.key for each, _ in wrong}) - 1
    raise WrongBytesError(
        f"{join_key(originals.location, file.key)}: {group.host_of(rank)} read "
        f"{'zeros' if file.has_zeros else 'other bytes'} at offset {file.offset:,}, and not what "
        "raydlio wrote there"
        + (f" (wrong too: {others:,} more of the files checked)" if others else ""),
        "The storage returned wrong bytes, or another program changed the file. "
        + originals.advice,
    )
