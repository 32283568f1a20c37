"""The record of a kept cluster."""

import os
import socket
from dataclasses import replace

import pytest

from raydlio import Observer
from raydlio.commands.cluster import cluster_down, cluster_status
from raydlio.errors import ClusterError
from raydlio.launch.cluster.discovery import _kept_for
from raydlio.launch.ssh import state as ssh_state
from raydlio.launch.ssh.state import Kept, KeptHost
from raydlio.mpi.driver.execute import execute

KEPT = Kept(
    address="127.0.0.1:9",
    token="first",
    hosts=(KeptHost("a", "127.0.0.1"),),
    pid=os.getpid(),
    birth=ssh_state.birth(os.getpid()),
)


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_a_second_cluster_cannot_take_the_place_of_the_first():
    ssh_state.claim(KEPT)
    with pytest.raises(ClusterError):
        ssh_state.claim(replace(KEPT, token="second"))
    ssh_state.save(replace(KEPT, token="second"))
    assert ssh_state.load() == KEPT
    assert cluster_status().status == "up"


def test_a_process_that_only_has_the_controllers_id_is_left_alone():
    ssh_state.claim(replace(KEPT, birth="an earlier boot/1"))
    assert cluster_status().status == "dead"
    for hosts in (None, "a"):
        with pytest.raises(ClusterError, match="is no longer running"):
            execute(["true"], hosts=hosts)
    cluster_down()  # A signal would end this very process.
    assert cluster_status().status == "down"


@pytest.mark.parametrize("content", ["", "[]", '{"hosts": [1]}'])
def test_a_damaged_record_is_reported_and_can_be_removed(content):
    ssh_state.claim(KEPT)
    ssh_state.state_path().write_text(content)
    with pytest.raises(ClusterError, match="raydlio cluster down"):
        cluster_status()
    cluster_down()
    assert cluster_status().status == "down"


def test_a_kept_cluster_is_found_by_any_name_of_this_machine():
    kept = replace(KEPT, hosts=(*KEPT.hosts, KeptHost("localhost", "127.0.0.1")))
    ssh_state.claim(kept)
    assert _kept_for([socket.gethostname(), "A"], Observer()) == kept
