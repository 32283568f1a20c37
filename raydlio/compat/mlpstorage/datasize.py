"""`datasize`: the storage that MLPerf Storage's rules ask for, and the commands to use next."""

from __future__ import annotations

import shlex
from argparse import Namespace
from dataclasses import dataclass, replace
from typing import Any

from raydlio.compat.dlio.files import override_texts
from raydlio.compat.dlio.folder import DlioFolder
from raydlio.compat.mlpstorage.verbs import CommandWords
from raydlio.compat.request import ToolRequest, plan_and_verdict
from raydlio.config.environment import collect_environment
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import is_object_location, normalize_location
from raydlio.config.masking import MASK
from raydlio.errors import UsageError
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.kinds.training.plan import (
    MEMORY_MULTIPLE,
    MIN_STEPS_PER_EPOCH,
    DatasetSize,
    size_dataset,
)
from raydlio.launch.options import Launch
from raydlio.output.printing import note, show
from raydlio.results.base import to_plain
from raydlio.runner.hosts import local_memory_bytes, stated_memory_bytes
from raydlio.runner.session import session
from raydlio.units import GIB, counted, format_bytes

_FILES_PER_FOLDER = 10_000
# The flags that the next commands need too. -x is not one, since its value may be a secret.
_FLAGS_PASSED_ON = (
    "hosts",
    "hostfile",
    "num_client_hosts",
    "accelerators_per_host",
    "node_selector",
    "address",
    "env_file",
    "interface",
    "o_direct",
    "data_dir",
    "checkpoint_folder",
    "results_dir",
    "systemname",
    "accelerator_type",
)


@dataclass(frozen=True, kw_only=True)
class Sizing(DatasetSize):
    ranks: int
    num_hosts: int
    total_memory_bytes: int
    memory_measured: bool


def _sizing(request: ToolRequest, *, may_ask_hosts: bool) -> Sizing:
    """Without --client-host-memory-in-gb, the hosts are asked for their memory."""
    launch, ranks, hosts = request.launch, request.ranks, request.hosts
    host_memory_gib = request.host_memory_gib
    count = max(len(hosts), named_host_count(launch) if host_memory_gib else 0)
    memory_bytes = stated_memory_bytes(host_memory_gib, count) or local_memory_bytes(launch, hosts)
    if memory_bytes is None:
        if not may_ask_hosts:
            raise UsageError(
                "--what-if starts nothing, so the hosts cannot be asked for their memory",
                "Add --client-host-memory-in-gb, or leave --what-if out.",
            )
        memories = _ask_hosts(launch, ranks, hosts)
        count, memory_bytes = len(memories), sum(memories)
    return Sizing(
        **vars(size_dataset(request.workload, ranks, memory_bytes)),
        ranks=ranks,
        num_hosts=count,
        total_memory_bytes=round(memory_bytes),
        memory_measured=host_memory_gib is None,
    )


def named_host_count(launch: Launch) -> int:
    """mlpstorage counts the memory of every named host, even one that gets no rank."""
    return launch.num_client_hosts or (len(launch.named_hosts) if launch.names_each_host else 0)


def _ask_hosts(launch: Launch, ranks: int, hosts: tuple[HostPlan, ...]) -> list[int]:
    """One rank on each host that the run would use, however many ranks the run has."""
    logins = {host.name: host.login for host in launch.named_hosts}
    is_known = launch.names_each_host
    count = len(hosts) if is_known else launch.hosts_wanted(ranks)
    asking = replace(
        launch,
        hosts=[logins[host.name] for host in hosts] if is_known else list(logins.values()),
        hostfile=None,
        num_client_hosts=count,
        accelerators_per_host=None,
    )
    with session(asking) as current:
        current.connect()
        from raydlio.launch.cluster.placement import usable_nodes

        count = count or max(1, min(ranks, len(usable_nodes(asking))))
        with current.start_ranks(count, checked=False) as group:
            return [host.mlperf_memory_bytes for host in group.facts]


def show_dataset_size(request: ToolRequest, command: CommandWords, arguments: Namespace) -> None:
    launch, hosts, memory_gib = request.launch, request.hosts, request.host_memory_gib
    size = _sizing(request, may_ask_hosts=not arguments.what_if)
    sized = {"dataset.num_files_train": size.num_files_train}
    subfolders = request.workload.dataset.num_subfolders_train
    own = {"accelerator_type": request.workload.accelerator}
    own_run = own | {"num_accelerators": request.ranks, "client_host_memory_in_gb": memory_gib}
    commands = {
        verb: _next_command(request, replace(command, verb=verb), arguments, flags, sized)
        for verb, flags in (("datagen", own | {"num_processes": request.ranks}), ("run", own_run))
    }
    rule = (
        f"{MEMORY_MULTIPLE} times the memory"
        if size.set_by == "memory"
        else f"{MIN_STEPS_PER_EPOCH} steps an epoch on {counted(request.ranks, 'accelerator')}"
    )
    lines = [
        f"Memory: {format_bytes(size.total_memory_bytes)} on {counted(size.num_hosts, 'host')}, "
        f"{'measured' if size.memory_measured else 'as given'}. The size is set by {rule}.",
        f"Number of training files: {size.num_files_train}",
        f"Number of training subfolders: {subfolders}",
        f"Total disk space required for training: {size.dataset_bytes / GIB:.2f} GiB",
        f"Run the following command to generate data:\n{commands['datagen']}",
        f"Then run the benchmark:\n{commands['run']}",
    ]
    document = to_plain(size) | {"min_num_files_train": size.num_files_train}
    document |= {"num_subfolders_train": subfolders, "commands": commands}
    show(document, "\n".join(lines), arguments.json)
    if arguments.data_dir is None:
        note("Add --data-dir to both commands to name the storage to test.")
    if (
        not command.mode
        and request.workload.preset_name == "unet3d"
        and not arguments.checkpoint_folder
    ):
        note("Add --checkpoint-folder to the run: v2's unet3d must save a checkpoint.")
    if len({host.ranks for host in hosts}) > 1:
        note("The run would be INVALID: every host must have the same number of accelerators.")
    if (folders := size.num_files_train // _FILES_PER_FOLDER) > 1 and not subfolders:
        note(f"Some filesystems do better with --params dataset.num_subfolders_train={folders}.")
    if arguments.results_dir is not None and not arguments.what_if:
        environment = collect_environment(exports=launch.env, env_file=launch.env_file)
        folder = DlioFolder(request.layout, request.workload.override(sized), environment)
        folder.describe(request.ranks, "completed")


def show_checkpoint_size(request: ToolRequest, command: CommandWords, arguments: Namespace) -> None:
    planned, verdict = plan_and_verdict(request)
    assert isinstance(planned, CheckpointPlan)
    layout = layout_of(request.workload, request.ranks)
    by_rank = [sum(file.size_bytes for file in layout.files(rank)) for rank in range(request.ranks)]
    saves = planned.num_checkpoints_write
    own = {"num_processes": request.ranks, "subset": arguments.subset}
    for name in ("num_checkpoints_write", "num_checkpoints_read", "deepspeed_zero_level"):
        own[name] = getattr(arguments, name)
    run = _next_command(request, replace(command, verb="run"), arguments, own, {})
    lines = [
        "Total GiB required per rank:",
        *(f"\tRank {rank}: {size / GIB:.2f} GiB" for rank, size in enumerate(by_rank)),
        f"Total GiB required for all ranks: {planned.checkpoint_bytes / GIB:.2f} GiB",
        f"Total disk space required for {counted(saves, 'checkpoint')}: "
        f"{saves * planned.checkpoint_bytes / GIB:.2f} GiB",
        f"MLPerf rules: {verdict}",
        f"Run the benchmark with:\n{run}",
    ]
    document = to_plain(planned) | {"bytes_by_rank": by_rank, "rules": to_plain(verdict)}
    show(document | {"commands": {"run": run}}, "\n".join(lines), arguments.json)
    if arguments.checkpoint_folder is None:
        note("Add --checkpoint-folder to the command to name the storage to test.")


def _next_command(
    request: ToolRequest,
    command: CommandWords,
    arguments: Namespace,
    own_flags: dict[str, Any],
    own_params: dict[str, Any],
) -> str:
    benchmark, verb, protocol = command.benchmark, command.verb, command.protocol
    model = str(request.workload.preset_name)
    if mode := command.mode:
        place = arguments.data_dir if command.is_training else arguments.checkpoint_folder
        is_object = place and is_object_location(normalize_location(place))
        words = [mode, benchmark, model, verb, protocol or ("object" if is_object else "file")]
    else:
        words = [benchmark, verb, f"--model={model}", *([f"--{protocol}"] if protocol else [])]
    passed_on = {name: getattr(arguments, name) for name in _FLAGS_PASSED_ON}
    for name, value in (passed_on | own_flags).items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            text = ",".join(value) if isinstance(value, list) else str(value)
            words.append(f"{flag}={text.removesuffix('.0') if isinstance(value, float) else text}")
    typed = replace(request.workload, overrides={}).override(arguments.params)
    params = override_texts(typed) | own_params
    if pairs := [f"{key}={value}" for key, value in params.items() if value != MASK]:
        words += ["--params", *pairs]
    return shlex.join(["raydlio", *words])
