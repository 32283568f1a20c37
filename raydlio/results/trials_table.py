"""The trials of any search or sweep as one flat Arrow table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raydlio.results.view import setting_text

if TYPE_CHECKING:
    import pyarrow as pa

_LAST = ("passed", "confirming", "bottleneck", "results_path")
_NESTED = ("settings", "figures", "diagnosis")


def trials_table(trials: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Of the trials as `search.json` has them."""
    import pyarrow as pa

    rows = [_row(number, trial) for number, trial in enumerate(trials, 1)]
    names = dict.fromkeys(["trial", *(name for row in rows for name in row if name not in _LAST)])
    return pa.table({name: _column([row.get(name) for row in rows]) for name in (*names, *_LAST)})


def _row(number: int, trial: Mapping[str, Any]) -> dict[str, Any]:
    own = {name: value for name, value in trial.items() if name not in _NESTED}
    own |= {**trial.get("figures", {}), "bottleneck": trial["diagnosis"]["bottleneck"]}
    settings = {
        f"settings.{key}" if key in (*own, "trial") else key: value
        for key, value in trial.get("settings", {}).items()
    }
    return {"trial": number, **settings, **own}


def _column(values: Sequence[Any]) -> pa.Array:
    """A setting that is a number in one trial and text in another is text in all."""
    import pyarrow as pa

    types = {type(value) for value in values if value is not None}
    if types in ({bool}, {str}) or types <= {int, float}:
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass
    return pa.array([None if value is None else setting_text(value) for value in values])
