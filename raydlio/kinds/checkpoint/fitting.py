"""Checkpoints in a suite: scaled down, and their times projected to the full size."""

from __future__ import annotations

from dataclasses import replace

from raydlio.errors import SettingError
from raydlio.kinds.checkpoint.choice import full_ranks
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.results.view import View
from raydlio.runner.fitting import SMALLEST_PART_BYTES, Part, Room, projected, rounded_down
from raydlio.units import format_bytes

_SAVES, _MOST_SAVES = 2, 10
_SAVING_SHARE = 1 / 6  # Of a part's time. Loading takes as long again.


class CheckpointPart(Part[CheckpointSettings]):
    """They are saved with no pause between them."""

    def fit(self, room: Room) -> None:
        given = self.written.num_checkpoints_write
        if (saves := _SAVES if given is None else given) < 1:
            hint = "A suite's folder starts empty, so there is nothing else to load."
            raise SettingError("num_checkpoints_write", "it saves no checkpoint", hint)
        written = replace(self.written, num_checkpoints_write=saves)
        workload = written.required_workload()
        if written.like is None and not workload.model.config:
            ranks = written.ranks(written.num_processes, "", full_ranks(workload) or 1)
            written = replace(written, num_processes=ranks)
        scale, each_bytes = workload.checkpoint.scale, written.chosen_layout.totals().size_bytes
        writable_bytes = room.writable_bytes(_SAVING_SHARE)
        if "checkpoint.scale" not in workload.overrides and saves * each_bytes > writable_bytes:
            wanted = max(SMALLEST_PART_BYTES, room.modest_bytes(_SAVING_SHARE))
            scale = rounded_down(min(scale, scale * wanted / (saves * each_bytes)))
            each_bytes = round(each_bytes * scale / workload.checkpoint.scale)
            if given is None and room.is_fast:
                saves = max(saves, min(_MOST_SAVES, int(writable_bytes / each_bytes / 2)))
                written = replace(written, num_checkpoints_write=saves)
                workload = written.required_workload()
        self.data_bytes = saves * each_bytes
        room.require(self.data_bytes)
        changes = {"checkpoint.scale": scale, "checkpoint.time_between_checkpoints": 0}
        self.settings = written.with_workload(workload.override(changes))

    def scored(self, view: View) -> View:
        assert isinstance(view.result, CheckpointResult)
        plan, workload = view.result.plan, self.settings.chosen
        whole = self.settings.with_workload(workload.override({"checkpoint.scale": 1}))
        full_bytes = whole.chosen_layout.totals().size_bytes
        facts = [self._model, format_bytes(full_bytes)]
        facts += [f"{plan.ranks:,} of its {plan.full_ranks:,} ranks"] * plan.subset
        facts += ["saved in the background"] * (plan.copy_bytes is not None)
        return projected(view, full_bytes / plan.checkpoint_bytes, ", ".join(facts))

    def describe(self) -> str:
        return f"{self._model}, saved and loaded"

    @property
    def _model(self) -> str:
        return self.settings.chosen.preset_name or self.settings.chosen.model.name
