"""What Open MPI and Hydra read about hosts and placement from anywhere but their flags.

That is their parameters, variables and files, and a batch scheduler's allocation.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any

from raydlio.config.hosts import HostEntry, file_entries, list_entries
from raydlio.config.textfile import read_text
from raydlio.errors import UsageError
from raydlio.mpi.driver.mapping import MAX_RANKS
from raydlio.mpi.driver.policies import parse_policy

_PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")
_PARAMETER_FILES = ("~/.openmpi/mca-params.conf", "~/.prte/mca-params.conf")
_HYDRA_FILE = "~/.mpiexec.hydra.conf"
_OFF = ("", "0", "false", "f", "no", "n", "off", "disable", "disabled", "none")
_SLOT_OBJECTS = {"cores": "core", "hwthreads": "hwthread", "numas": "numa"} | dict.fromkeys(
    ("sockets", "packages"), "socket"
)


@dataclass(frozen=True)
class Setting:
    source: str
    """As the user knows it, such as `HYDRA_HOST_FILE` or `--mca rmaps`."""
    option: str
    """The field of `PlacementOptions` that it decides, unless a flag does."""
    text: str
    convert: Callable[[str], Any]
    """Gives the field's value, or None if the text asks for nothing."""
    is_hydras: bool = False

    @property
    def value(self) -> Any:
        try:
            return self.convert(self.text)
        except UsageError as error:
            hint = f"Remove that setting, or change it. {error.hint}"
            raise UsageError(f"raydlio cannot honour {self}", hint) from None

    def __str__(self) -> str:
        return f"{self.source}={self.text[:80]}"


def _is_on(text: str) -> bool:
    return text.lower() not in _OFF


def _if_on(value: object) -> Callable[[str], object]:
    return lambda text: value if _is_on(text) else None


def _refused(hint: str, off: Container[str] = _OFF) -> Callable[[str], None]:
    def refuse(text: str) -> None:
        if text.lower() not in off:
            raise UsageError(text, hint)

    return refuse


def _checked(policy: str, form: str = "{}") -> Callable[[str], str]:
    def check(text: str) -> str:
        values: dict[str, Any] = {policy: form.format(text)}
        parse_policy(**values)
        return form.format(text)

    return check


def _number(text: str) -> int | None:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise UsageError(text, "Give a whole number.")
    return int(text) or None


def _unless_none(text: str) -> str | None:
    return None if text.lower() == "none" else text


def _path(text: str) -> str | None:
    return _unless_none(text) and os.path.realpath(os.path.expanduser(text))


def _slots(text: str) -> int | str | None:
    return _unless_none(text) and (_SLOT_OBJECTS.get(text.lower()) or _number(text))


def _intel_domain(text: str) -> str:
    return _checked("bind_to")(re.sub("^cache([123])$", r"l\1cache", text.lower()))


_BY_POLICY = "Place ranks with --map-by, --rank-by and --bind-to."
_BY_NAME = "Name the hosts to use with -H or --hostfile."
_Rules = dict[str, tuple[str, Callable[[str], Any]]]

# The first pattern that matches a name decides. No flag overrides a rule whose field is "".
_OPEN_MPI_RULES: _Rules = {
    "[op]rte_default_hostfile": ("default_hostfile", _path),
    "[op]rte_default_dash_host": ("default_hosts", _unless_none),
    "[op]rte_set_default_slots": ("default_slots", _slots),
    "ras": ("schedulers", str),
    "rmaps_(base|default)_(mapping|schedule)_policy": ("map_by", _checked("map_by")),
    "rmaps_(base|default)_ranking_policy": ("rank_by", _checked("rank_by")),
    "hwloc_(base|default)_binding_policy": ("bind_to", _checked("bind_to")),
    **{f"rmaps_base_by{each}": ("map_by", _if_on(each)) for each in ("node", "slot", "core")},
    **{f"hwloc_base_bind_to_{each}": ("bind_to", _if_on(each)) for each in ("core", "socket")},
    "rmaps_(base|ppr)_pernode": ("per_host", _if_on(1)),
    "rmaps_(base|ppr)_n_pernode": ("per_host", _number),
    "rmaps_(base|ppr)_n_persocket": ("map_by", _checked("map_by", "ppr:{}:socket")),
    "rmaps_(base|ppr)_pattern": ("map_by", _checked("map_by", "ppr:{}")),
    "rmaps_base_cpus_per_(proc|rank)": ("cpus_per_rank", _number),
    "hwloc_(base_)?use_hwthreads_as_cpus": ("hwthreads", _if_on(True)),
    "rmaps_base_oversubscribe": ("oversubscribe", _if_on(True)),
    "rmaps_base_no_oversubscribe": ("oversubscribe", _if_on(False)),
    "rmaps_base_no_schedule_local|[op]rte_(max_vm_size|node_regex|set_default_slots_override)"
    "|ras_base_multiplier|ras_simulator_num_nodes": ("", _refused(_BY_NAME)),
    # CPU 0 is a list too, so this one has no value that means "off".
    r"hwloc_\w+_(cpu_set|cpu_list|slot_list)": ("", _refused(_BY_POLICY, off=())),
    r"rmaps(_(?!.*(verbose|display|inherit|priority)).*)?|[op]rte_rankfile"
    r"|hwloc_(base|use)_topo_file": ("", _refused(_BY_POLICY)),
}
_HYDRA_RULES: _Rules = {
    "(I_MPI_)?HYDRA_HOST_FILE": ("default_hostfile", _path),
    "I_MPI_HYDRA_HOSTS_GROUP": ("default_hosts", lambda text: ",".join(expanded(text))),
    "I_MPI_PERHOST|HYDRA_PPN": ("per_host", _number),
    "(I_MPI_)?HYDRA_RMK": ("schedulers", lambda text: "none" if text == "user" else None),
    "HYDRA_MAPPING": ("map_by", _checked("map_by")),
    "HYDRA_BINDING": ("bind_to", _checked("bind_to")),
    "I_MPI_PIN_DOM(AIN)?": ("bind_to", _intel_domain),
    "I_MPI_PIN_(PROCESSOR_(EXCLUDE_)?LIST|PROCS|CELL|ORDER)": (
        "bind_to",
        _refused("--bind-to takes its place.", off=()),
    ),
    "HYDRA_MEMBIND": ("", _refused("Start the program under numactl.")),
    "HYDRA_CONFIG_FILE": ("", _refused("Write the file's flags on the command line.")),
}


def decides_placement(parameter: str) -> bool:
    return any(re.fullmatch(pattern, parameter) for pattern in _OPEN_MPI_RULES)


def settings_by_priority(parameters: Mapping[str, str]) -> list[list[Setting]]:
    """The settings from `--mca`, then from variables, then from the user's files."""
    typed = [each for k, v in parameters.items() for each in _read(f"--mca {k}", k, v)]
    tiers = [typed]
    for settings in (_from_variables(), _from_files()):
        # One that is given again is replaced, even by a value that turns it off.
        above = {(each.option, each.convert) for tier in tiers for each in tier}
        tiers.append([each for each in settings if (each.option, each.convert) not in above])
    return tiers


def _read(source: str, name: str, text: str, rules: _Rules = _OPEN_MPI_RULES) -> Iterator[Setting]:
    for pattern, (option, convert) in rules.items():
        if text.strip() and re.fullmatch(pattern, name):
            yield Setting(source, option, text.strip(), convert, rules is _HYDRA_RULES)
            return


def _from_variables() -> Iterator[Setting]:
    intel_pins = _is_on(os.environ.get("I_MPI_PIN") or "on")
    for name, text in os.environ.items():
        if name.startswith(_PREFIXES):
            yield from _read(name, name.partition("_MCA_")[2], text)
        elif intel_pins or not name.startswith("I_MPI_PIN_"):
            yield from _read(name, name, text, _HYDRA_RULES)


def _from_files() -> Iterator[Setting]:
    chosen = os.environ.get("OMPI_MCA_mca_base_param_files")  # noqa: SIM112
    for path in re.split("[,:]", chosen) if chosen else _PARAMETER_FILES:
        pairs = (line.partition("=") for line in _lines(path))
        for name, text in {name.strip(): text for name, _, text in pairs}.items():
            yield from _read(f"{path}: {name}", name, text.strip().strip("\"'"))
    if lines := _lines(_HYDRA_FILE):
        yield Setting(_HYDRA_FILE, "", lines[0], _HYDRA_RULES["HYDRA_CONFIG_FILE"][1])


def _lines(path: str) -> list[str]:
    if not os.path.isfile(os.path.expanduser(path)):
        return []
    lines = read_text(path, "file of MPI settings").splitlines()
    return [kept for line in lines if (kept := line.partition("#")[0].strip())]


_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_NAME_THE_HOSTS = "Name the hosts with -H or --hostfile."


def expanded(ranges: str) -> list[str]:
    """The names in Slurm's notation: `n[08-10,12],m` is n08, n09, n10, n12 and m."""
    patterns = re.split(r",(?![^\[]*\])", ranges)
    names = list(islice((name for each in patterns for name in _names(each)), MAX_RANKS + 1))
    if len(names) > MAX_RANKS:
        raise UsageError(f"{ranges[:80]} is over {MAX_RANKS:,} hosts", "Check the ranges.")
    return names


def _names(pattern: str) -> Iterator[str]:
    if not (match := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", pattern)):
        yield pattern
        return
    head, ranges, tail = match.groups()
    for each in ranges.split(","):
        ends = _RANGE.fullmatch(each)
        if not ends or not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise UsageError(f"{pattern[:80]} is not a range of hosts", "Write it as n[01-04,7].")
        for number in numbers:
            yield from (f"{head}{number:0{len(ends[1])}}{rest}" for rest in _names(tail))


def _slurm_hosts(nodes: str) -> tuple[HostEntry, ...]:
    names, tasks = expanded(nodes), os.environ.get("SLURM_TASKS_PER_NODE")
    if not tasks:
        return list_entries(names)
    runs = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,5})\))?", tasks)  # 2(x3),1 is 2, 2, 2 and 1.
    counts = [count for each, times in runs for count in repeat(each, int(times or 1))]
    if len(counts) != len(names):
        raise UsageError("SLURM_TASKS_PER_NODE has counts for other hosts", _NAME_THE_HOSTS)
    return list_entries([f"{name}:{count}" for name, count in zip(names, counts, strict=True)])


def _lsf_hosts(pairs: str) -> tuple[HostEntry, ...]:
    return list_entries(re.sub(r"\s+([0-9]+)(?!\S)", r":\1", pairs))


def _grid_engine_hosts(path: str) -> tuple[HostEntry, ...]:
    lines = read_text(path, "hostfile").splitlines()
    return list_entries([":".join(line.split()[:2]) for line in lines])


SCHEDULERS: dict[str, tuple[str, Callable[[str], tuple[HostEntry, ...]]]] = {
    "SLURM_JOB_NODELIST": ("slurm", _slurm_hosts),
    "SLURM_NODELIST": ("slurm", _slurm_hosts),
    "PBS_NODEFILE": ("tm", file_entries),
    "LSB_MCPU_HOSTS": ("lsf", _lsf_hosts),
    "PE_HOSTFILE": ("gridengine", _grid_engine_hosts),
    "LOADL_HOSTFILE": ("loadleveler", file_entries),
    "COBALT_NODEFILE": ("cobalt", file_entries),
}
"""By the variable that shows an allocation: Open MPI's name for the scheduler, and its reader."""
