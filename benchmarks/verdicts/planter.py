"""Turns a fault on as a run's timing begins, and off again for what is only set-up."""

import re
from dataclasses import replace

import raydlio
from tests.support.delays import Behaviour

_TIMED = re.compile(r"(epoch 1/\d+|saving checkpoint 1/\d+|loading \d+ replicas?|serving)$")
_UNTIMED = re.compile(r"starting ranks|generating|removing")


class Planter(raydlio.Observer):
    def __init__(self, storage, behaviour, spell_in_run=1):
        self._storage, self._behaviour, self._spell_in_run = storage, behaviour, spell_in_run
        self._label, self._runs = "", 0
        self.planted_at = None
        """The `time.time` from which the fault counts. None if its run never began."""
        self._has_spell = any((behaviour.outage, behaviour.slowdown, behaviour.errors))
        storage.behave(Behaviour())

    def progress(self, progress):
        is_new, self._label = progress.label != self._label, progress.label
        if is_new and _TIMED.search(progress.label):
            self._runs += 1
            if self._has_spell and self._runs != self._spell_in_run:
                calm = replace(self._behaviour, outage=None, slowdown=None, errors=None)
                self._storage.behave(calm)
            else:
                self.planted_at = self._storage.behave(self._behaviour)
        elif is_new and _UNTIMED.search(progress.label):
            self._storage.behave(Behaviour())
