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
        self._is_timed, self._runs = False, 0
        self.planted_at = None
        """The `time.time` from which the fault counts. None if its run never began."""
        self._has_spell = any((behaviour.outage, behaviour.slowdown, behaviour.errors))
        storage.behave(Behaviour())

    def progress(self, progress):
        """A suite shows some notes as a label, after which the same run's label comes again."""
        if not self._is_timed and _TIMED.search(progress.label):
            self._is_timed, self._runs = True, self._runs + 1
            if self._has_spell and self._runs != self._spell_in_run:
                calm = replace(self._behaviour, outage=None, slowdown=None, errors=None)
                self._storage.behave(calm)
            else:
                self.planted_at = self._storage.behave(self._behaviour)
        elif self._is_timed and _UNTIMED.search(progress.label):
            self._is_timed = False
            self._storage.behave(Behaviour())
