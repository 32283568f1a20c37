"""Finding the MPI library behind a command."""

import os

import pytest

from raydlio.mpi.host.messages import ProgramCommand
from raydlio.mpi.pmi.library import MPICH, OPEN_MPI, find_library
from tests.support.mpi import compiled_ring, python_with


def library_of(words, folder):
    return find_library(
        ProgramCommand(words=list(map(str, words)), variables=os.environ, folder=folder)
    )


@pytest.mark.parametrize(
    "head",
    ["#!{python}\n", "#!/usr/bin/env {python}\n", "#!/bin/sh\n'''exec' \"{python}\" \"$0\"\n"],
)
def test_a_script_has_the_library_of_its_interpreter(head, tmp_path):
    (tmp_path / "tool").write_text(head.format(python=python_with("openmpi5")))
    (tmp_path / "tool").chmod(0o755)
    found = library_of(["./tool"], tmp_path)
    assert (found.family, found.is_guess) == (OPEN_MPI, False)
    assert "/openmpi5/lib/" in found.libpmix


def test_behind_a_wrapper_it_is_a_guess(tmp_path):
    found = library_of(["nice", "-n", "1", compiled_ring("mpich", tmp_path)], tmp_path)
    assert (found.family, found.is_guess, found.needs_pmix) == (MPICH, True, False)
