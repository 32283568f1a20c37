"""What to try on a loader that fell short, in the names of its own arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from raydlio.kinds.training.user_loader.arguments import PREFIX, SETTING, flag_of
from raydlio.units import counted

_PROCESSES = re.compile(r"((num|n|max)_?)?(workers|procs?|processes)")
_THREADS = re.compile(r"((num|n|max|io|read)_?)?(threads|readers|parallel_calls|concurrency)")
_MARGIN, _CORE_SHARE = 1.1, 0.8
_MOST_GROWTH = 16

Keywords = Mapping[str, int | None]
"""A function's keywords, each with its value if that is a whole number."""


class Advice(NamedTuple):
    text: str
    settings: dict[str, Any]


def for_waiting(keywords: Keywords, workers: int, share: float) -> Advice:
    """With `workers` processes at work, it made this `share` of the batches that were needed."""
    if not (name := _named(keywords, _PROCESSES) or _named(keywords, _THREADS)):
        how = f"--sweep {PREFIX}NAME=A,B,C"
        if not keywords:
            text = f"As a keyword of its function, either can be tuned with {how}."
        else:
            text = f"{how} tunes its function's keywords: {', '.join(keywords)}."
        return Advice(f"Give the loader more workers, or a deeper prefetch. {text}", {})
    now, growth = max(0, keywords[name] or workers), 1 / max(share, 1 / _MOST_GROWTH)
    # Without workers, a loader makes its batch between two steps, and not during them.
    wanted = max(now + 1, math.ceil(_MARGIN * (now * growth if now else growth - 1)))
    values = sorted({max(now + 1, wanted * 3 // 4), wanted, 2 * wanted})
    text = (
        f"Try {flag_of(name, wanted)}, or find the fewest that will do with "
        f"--sweep {PREFIX}{name}={','.join(map(str, values))}."
    )
    return Advice(text, {SETTING: {name: wanted}})


def for_cpu(keywords: Keywords, workers: int, needed: float, cores: float) -> Advice:
    """It has `needed` cores' work for each accelerator, and the hosts have `cores` for each."""
    wanted, name = math.ceil(needed / _CORE_SHARE), _named(keywords, _PROCESSES)
    now = (keywords[name] if name else None) or workers
    more = flag_of(name, wanted) if name else counted(wanted, "worker")
    if needed > cores or wanted <= now:
        also = f", and the loader {more}" * (wanted > now)
        text = (
            "More workers alone will not help. Give each accelerator "
            f"{counted(wanted, 'free core')}{also}, or make the decoding cheaper."
        )
        return Advice(text, {})
    settings = {SETTING: {name: wanted}} if name else {}
    return Advice(f"Give the loader {more}, or make the decoding cheaper.", settings)


def _named(keywords: Keywords, pattern: re.Pattern[str]) -> str | None:
    return next(filter(pattern.fullmatch, keywords), None)
