"""The flags of `mpirun`, `mpiexec` and `exec`: Open MPI's, Hydra's and raydlio's cluster flags."""

from __future__ import annotations

import difflib
import re
from argparse import REMAINDER, SUPPRESS, ArgumentParser
from collections.abc import Sequence
from typing import Any

import raydlio
from raydlio.config.flags import add_flags, add_json
from raydlio.errors import UsageError
from raydlio.launch.options import Launch
from raydlio.mpi.driver.request import MPI_CHOICES
from raydlio.rank.topology import LEVELS

_PAIRS = ("mca", "pmixmca", "prtemca", "genv", "own_env")
"""The destinations of flags that take a name and a value, as two words."""

# A value in the flag's own word: -n4, -xNAME, -Ha:2,b:2.
_JOINED = re.compile(r"-[nN]\d+|-x[A-Z_].*|-x\w+=.*|-H.+|-s.*[\d,:.].*", re.S)

# Each would change the run.
_REFUSED = {
    "rankfile rf cpu-set cpu-list slot-list cartofile cf cpu-bind rankmap": (
        "Place ranks with --map-by, --rank-by and --bind-to."
    ),
    "nolocal skip-launch-node max-vm-size add-host add-hostfile order-nodes rmk arch": (
        "Name the hosts to use with --hosts, or by their labels with --node-selector."
    ),
    "machine": "It is a file in Intel MPI and a list in MPICH: write -f FILE or -hostlist a,b.",
    "soft": "Give the number of ranks with -n.",
    "membind": "Start the program under numactl.",
    "gpus-per-proc g gpu-subdevs-per-proc": "Have each rank choose its GPU by LOCAL_RANK.",
    "hnp dvm": "Give a running Ray cluster with --address.",
    "do-not-launch": "See the map with `-v true` in place of the command.",
    "app configfile": "Write the programs on the command line, as `A : B`.",
    "tune am": "Give each parameter with --mca, or set OMPI_MCA_mca_base_param_files.",
    "preload-binary preload-files": "Put the files on storage that every host mounts.",
    "enable-recovery continuous max-restarts with-ft disable-auto-cleanup": (
        "The first rank to fail always ends the job."
    ),
    "xterm gdb debugger tv": "Send raydlio SIGUSR1 to see every rank's stack.",
    "outfile-pattern errfile-pattern xml xml-file": "Use --output-filename or --tag-output.",
    "ompi-server nameserver usize": "MPI_Comm_spawn and the name service are not available.",
    "launch-agent launcher-exec bootstrap-exec": "Set RAYDLIO_SSH to choose the ssh command.",
}


class _Bindings(tuple[str, ...]):
    """The plain values, for the help. One with modifiers is checked along with the mapping."""

    def __contains__(self, value: object) -> bool:
        return True


def add_launcher_flags(parser: ArgumentParser, with_mpi: bool) -> None:
    group: Any = parser.add_argument_group("ranks")

    def add(names: str, help: str = SUPPRESS, **settings: Any) -> None:
        """Only the first name is shown. Any name may be typed with one dash or two."""
        first, *others = names.split()
        action = group.add_argument(first, help=help, **settings)
        if others:
            group.add_argument(*others, help=SUPPRESS, **{**settings, "dest": action.dest})

    def switch(names: str, help: str = SUPPRESS, **settings: Any) -> None:
        add(names, help, action="store_const", **{"const": True, **settings})

    def for_mpi(help: str) -> str:
        return help if with_mpi else SUPPRESS

    number: dict[str, Any] = {"type": int, "metavar": "N"}
    add("-n -np -c --np --num-processes", "ranks in all (also -np)", dest="ranks", **number)
    add("-N --npernode --ranks-per-node", "ranks on each host", dest="per_host", **number)
    add("-ppn -perhost -grr", dest="ppn", **number)
    switch("-rr", dest="ppn", const=1)
    add("-H -host --host", "the same as --hosts", dest="hosts", action="append", metavar="a:5,b:4")
    add("-hostlist -machines -machinelist -hosts-group", action="append", dest="hostlist")
    add("-hostfile --machinefile", dest="hostfile")
    add("--default-hostfile")
    add("-f", dest="hydra_hostfile")
    add("--map-by", "slot, node, core, numa, socket, ppr:N:OBJECT; add :PE=N", metavar="HOW")
    add("--rank-by", "slot, node, fill, span, or an object such as socket", metavar="HOW")
    for level in ("node", "slot", "core", "socket"):
        switch(f"--by{level}", dest="map_by", const=level)
    for level in ("core", "socket"):
        switch(f"--bind-to-{level}", dest="bind_to", const=level)
    add("-binding", dest="bind_to")
    add("--ppr")
    switch("--pernode", dest="per_host", const=1)
    add("--npersocket", **number)
    add("--cpus-per-proc --cpus-per-rank", **number)
    switch("--use-hwthread-cpus")
    switch("--oversubscribe", "allow more ranks than the hosts have slots")
    switch("--nooversubscribe", dest="oversubscribe", const=False)
    switch("--allow-run-as-root")
    add("--wdir -wd", "the ranks' working directory", metavar="DIR")
    add("--timeout", "end all ranks after this long", type=float, metavar="SECONDS")
    switch("--report-state-on-timeout --get-stack-traces")  # Both are always done.

    group = parser.add_argument_group("variables and MPI")
    pair: dict[str, Any] = {"action": "append", "metavar": "NAME VALUE"}
    add("-genv", "set a variable in all ranks", **pair)
    add("-env", for_mpi("set a variable in one program of `A : B`"), dest="own_env", **pair)
    add("-genvlist -envlist", action="append")
    switch("-genvall -envall")
    switch("-genvnone -envnone", dest="genvall", const=False)
    add("--mca --gmca --omca --gomca", for_mpi("set a parameter of Open MPI"), **pair)
    add("--pmixmca --gpmixmca", **pair)
    add("--prtemca", **pair)
    add("--prefix", for_mpi("where MPI is installed on the hosts"), metavar="DIR")
    add("--mpi", for_mpi("the start-up protocol (default: auto)"), choices=MPI_CHOICES)
    add("-iface", dest="interface")
    add("-launcher -bootstrap")
    if with_mpi:
        add("--shim", "write mpirun and mpiexec into DIR, for tools that call them", metavar="DIR")

    group = parser.add_argument_group("input and output")
    switch("--tag-output", "begin each line with its rank")
    switch("-l -prepend-rank", dest="prepend_rank")
    switch("--timestamp-output")
    switch("--merge-stderr-to-stdout")
    add("--output-filename", "also save each rank's output in DIR/1/rank.N", metavar="DIR")
    add("--output")
    add("--stdin", for_mpi("the rank that reads standard input, or none"), metavar="RANK")
    switch(
        "-v --verbose -d --debug-devel --debug-daemons --display-map --report-bindings "
        "--display-allocation --display-devel-map -print-rank-map",
        "show each rank's host and CPUs before the start",
        dest="verbose",
    )
    add("--display")
    switch("-q --quiet", dest="quiet")
    version = f"{parser.prog.rpartition(' ')[2]} (raydlio) {raydlio.__version__}"
    group.add_argument("-V", "--version", action="version", version=version, help=SUPPRESS)

    add_flags(parser, Launch)
    add_json(parser)
    known = parser._option_string_actions
    known["--hosts"].nargs = 1  # Elsewhere it takes several words; here it would take the command.
    known["--bind-to"].choices = _Bindings(("none", *LEVELS))
    known["--bind-to"].metavar = "OBJECT"
    known["--bind-to"].help = "pin each rank: none, hwthread, core, l3cache, numa or socket"
    known["--interface"].help = "the network interface or subnet between the ranks"
    parser.add_argument("command", nargs=REMAINDER, metavar="[--] COMMAND ...")


def normalized(parser: ArgumentParser, words: Sequence[str]) -> list[str]:
    """Each flag as one word in the parser's own spelling, then `--` and the command.

    argparse knows neither one dash for two, nor values that begin with a dash, and it would read
    `-nolocal` as `-n olocal`.
    """
    known = parser._option_string_actions
    spelling = {flag.lstrip("-"): flag for flag in known}
    rest, result, hostfiles = list(words), [], []
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        typed, has_value, value = word.partition("=")
        name = typed.removeprefix("-").removeprefix("-")
        if name not in spelling and not _refusal_hint(name) and _JOINED.fullmatch(word):
            name, has_value, value = word[1], "=", word[2:]
        if name not in spelling:
            raise _refusal(parser, typed, list(spelling))
        flag = spelling[name]
        if known[flag].nargs == 0:
            result.append(flag + has_value + value)
            continue
        values = [value] if has_value else [_take(rest, typed, "a value")]
        if known[flag].dest in _PAIRS and "=" not in values[0]:
            values.append(_take(rest, typed, "a name and a value"))
        if known[flag].dest in ("hostfile", "hydra_hostfile"):
            hostfiles += values
        result.append(f"{flag}={'='.join(values)}")
    only_one("hostfile", *hostfiles)  # argparse would keep the last.
    return result + (rest if rest[:1] in ([], ["--"]) else ["--", *rest])


def only_one(what: str, *values: Any) -> Any:
    """The value that several flags for one thing agree on, or None."""
    given = list(dict.fromkeys(value for value in values if value is not None))
    if len(given) > 1:
        raise UsageError(f"more than one {what} is given: {given[0]} and {given[1]}", "Give one.")
    return next(iter(given), None)


def _take(rest: list[str], flag: str, what: str) -> str:
    if not rest or rest[0] == "--":
        raise UsageError(f"{flag} needs {what}", "Put it right after the flag.")
    return rest.pop(0)


def _refusal_hint(name: str) -> str | None:
    return next((hint for names, hint in _REFUSED.items() if name in names.split()), None)


def _refusal(parser: ArgumentParser, flag: str, names: Sequence[str]) -> UsageError:
    name = flag.lstrip("-")
    if hint := _refusal_hint(name):
        return UsageError(f"raydlio cannot honour {flag}", hint)
    near = difflib.get_close_matches(name, names, 1)
    guess = f"; did you mean --{near[0]}?" if near else ""
    return UsageError(f"unknown argument {flag[:80]}{guess}", f"See `{parser.prog} --help`.")
