"""From a parsed command line to a `ProgramRequest`."""

from __future__ import annotations

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.flags import given_flags
from raydlio.errors import UsageError
from raydlio.launch.options import Launch
from raydlio.mpi.cli.flags import only_one
from raydlio.mpi.driver.launcher_settings import decides_placement, expanded
from raydlio.mpi.driver.placement import PlacementOptions, RankPlacement, resolve_placement
from raydlio.mpi.driver.request import HYDRA_TAG, OPEN_MPI_TAG, Program, ProgramRequest, Streams
from raydlio.mpi.host.variables import is_private

_OF_A_PROGRAM = ("ranks", "hosts", "wdir", "own_env", "env", "command")
_VARIABLE_LIST = "mca_base_env_list"
_OF_THE_DAEMONS = re.compile(r"(plm|routed|oob|grpcomm|ras|rmaps|odls|iof|rml|orte|prte)(_.*)?")
_CHANGES_THE_RUN = re.compile(
    r"(ess|schizo)(_(?!.*verbose).*)?|orte_fork_agent"
    r"|(orte|prte)_(enable_recovery|abort_on_non_zero_status|allowed_exit_without_sync)"
)
_OF_THE_HOST = re.compile(r"HOSTNAME|PWD|OLDPWD|SHLVL|_|DISPLAY|SSH_.*|XDG_RUNTIME_DIR")


class CommandLine:
    def __init__(self, arguments: Namespace, with_mpi: bool) -> None:
        self._given, self._with_mpi = arguments, with_mpi
        self._later = _later_programs(arguments) if with_mpi else []
        self.ignored: list[str] = []
        """The flags that cannot matter."""
        if arguments.launcher:
            self.ignored.append("-launcher")
        self._variables = self._parameters()
        programs = self._programs()
        self.request = ProgramRequest(
            programs=programs,
            mpi=(arguments.mpi or "auto") if with_mpi else None,
            placement=self._placement(),
            streams=self._streams(),
            variables=self._variables,
            prefix=arguments.prefix if with_mpi else None,
            timeout_s=self._timeout_s(),
            verbose=bool(arguments.verbose or arguments.display),
        )

    @property
    def options(self) -> dict[str, Any]:
        """Those of `Launch`."""
        given = self._given
        everything = (name for name in os.environ if given.genvall and name.isidentifier())
        exports = [
            *(n for n in everything if not is_private(n) and not _OF_THE_HOST.fullmatch(n)),
            *(name for names in given.genvlist or () for name in names.split(",") if name),
            *(given.env or ()),
            *(given.genv or ()),
        ]
        placed = {"hosts": None, "hostfile": None, "bind_to": "none"}  # The request has these.
        return given_flags(given, Launch) | placed | {"env": exports}

    def _programs(self) -> list[Program]:
        first = self._given
        # With the first program, -x, -wdir and a lone list of hosts are for the whole job.
        own_hosts = first.hosts if any(each.hosts for each in self._later) else None
        programs = [
            Program(
                _command(first.command),
                first.ranks,
                hosts=own_hosts,
                env=_pairs(first.own_env),
                working_dir=first.wdir,
            )
        ]
        if own_hosts:
            first.hosts = None
        for each in self._later:
            passed = [word for word in each.env or () if "=" not in word]
            first.env = [*(first.env or ()), *passed]
            programs.append(
                Program(
                    _command(each.command),
                    each.ranks,
                    hosts=each.hosts,
                    env=_pairs([w for w in each.env or () if "=" in w]) | _pairs(each.own_env),
                    working_dir=each.wdir or first.wdir,
                )
            )
        return programs

    def _parameters(self) -> dict[str, str]:
        """The MCA parameters that are for the ranks. Those that place them are read later."""
        given = self._given
        typed = _pairs(given.prtemca) | _pairs(given.mca)
        if not self._with_mpi:
            named = ("mca", "pmixmca", "prtemca", "prefix", "mpi", "stdin")
            self.ignored += [f"--{name}" for name in named if getattr(given, name)]
            return {}
        variables = {f"PMIX_MCA_{name}": value for name, value in _pairs(given.pmixmca).items()}
        for prefix in ("OMPI_MCA_", "PRTE_MCA_"):
            if value := os.environ.get(prefix + _VARIABLE_LIST):
                typed.setdefault(_VARIABLE_LIST, value)
        for name, value in typed.items():
            if decides_placement(name):
                continue
            if name == _VARIABLE_LIST:
                given.env = [*filter(None, value.split(";")), *(given.env or ())]
            elif _CHANGES_THE_RUN.fullmatch(name):
                hint = "It steers Open MPI's own launcher. See `raydlio mpirun --help`."
                raise UsageError(f"raydlio cannot honour --mca {name}", hint)
            elif _OF_THE_DAEMONS.fullmatch(name) and not name.endswith("help_aggregate"):
                self.ignored.append(f"--mca {name}")
            else:
                variables[f"OMPI_MCA_{name}"] = value
        return variables

    def _placement(self) -> RankPlacement:
        given = self._given
        hydra_hosts = [name for names in given.hostlist or () for name in expanded(names)]
        asked = PlacementOptions(
            hosts=[*(given.hosts or ()), *hydra_hosts] or None,
            hostfile=only_one("hostfile", given.hostfile, given.hydra_hostfile),
            default_hostfile=given.default_hostfile,
            address=given.address,
            map_by=only_one(
                "mapping",
                given.map_by,
                None if given.ppr is None else f"ppr:{given.ppr}",
                None if given.npersocket is None else f"ppr:{given.npersocket}:socket",
            ),
            rank_by=given.rank_by,
            bind_to=given.bind_to,
            per_host=only_one("number of ranks for each host", given.per_host, given.ppn),
            cpus_per_rank=given.cpus_per_proc,
            hwthreads=given.use_hwthread_cpus,
            oversubscribe=given.oversubscribe,
            as_hydra=bool(given.ppn or given.hydra_hostfile or hydra_hosts),
        )
        parameters = _pairs(given.prtemca) | _pairs(given.mca) if self._with_mpi else {}
        placement = resolve_placement(asked, parameters, self._with_mpi)
        return replace(placement, notes=()) if given.quiet else placement

    def _streams(self) -> Streams:
        given = self._given
        folder, only_to_folder = given.output_filename, False
        for directive in filter(None, (given.output or "").split(",")):
            name, _, value = directive.partition("=")
            if name.lower() in ("dir", "directory") and value:
                folder = value
            elif name.lower() in ("tag", "timestamp", "merge", "merge-stderr-to-stdout"):
                merges = name.lower().startswith("merge")
                setattr(
                    given, "merge_stderr_to_stdout" if merges else f"{name.lower()}_output", True
                )
            else:
                hint = "Use tag, timestamp, merge-stderr-to-stdout or dir=DIR."
                raise UsageError(f"raydlio cannot honour --output {directive[:80]}", hint)
        if folder and folder.lower().endswith(":nocopy"):
            folder, only_to_folder = folder.rpartition(":")[0], True
        tag = HYDRA_TAG if given.prepend_rank else OPEN_MPI_TAG if given.tag_output else ""
        if given.timestamp_output:
            tag = "{time}" + (tag or "<{stream}>:")
        reader = (given.stdin or "0") if self._with_mpi else "none"
        if reader != "none" and not re.fullmatch("[0-9]{1,9}", reader):
            raise UsageError(
                f"raydlio cannot honour --stdin {reader[:80]}", "Give a rank, or none."
            )
        return Streams(
            stdin=None if reader == "none" else getattr(sys.stdin, "buffer", None),
            input_rank=0 if reader == "none" else int(reader),
            stdout=sys.stderr if given.json else None,
            tag=tag or None,
            merge_stderr=bool(given.merge_stderr_to_stdout),
            folder=folder,
            only_to_folder=only_to_folder,
        )

    def _timeout_s(self) -> float | None:
        text = os.environ.get("MPIEXEC_TIMEOUT") if self._with_mpi else None
        if self._given.timeout is not None or not text:
            return self._given.timeout  # type: ignore[no-any-return]
        try:
            return float(text) or None
        except ValueError:
            raise UsageError("MPIEXEC_TIMEOUT is not a number", "Set it to seconds.") from None


def _later_programs(first: Namespace) -> list[Namespace]:
    """Splits `A : B`. Flags for the whole job may stand with any part, and move to the first."""
    parser: ArgumentParser = first.parser
    parts: list[list[str]] = [[]]
    for word in first.command:
        if word == ":":
            parts.append([])
        else:
            parts[-1].append(word)
    first.command, later = parts[0], [parser.parse_args(part) for part in parts[1:]]
    for each in later:
        for name, value in vars(each).items():
            before = getattr(first, name)
            if name in _OF_A_PROGRAM or value in (before, parser.get_default(name)):
                continue
            if isinstance(value, list):
                value = [*(before or ()), *value]
            elif before != parser.get_default(name):
                spellings = [a.option_strings[0] for a in parser._actions if a.dest == name]
                flag = own if (own := f"--{name.replace('_', '-')}") in spellings else spellings[0]
                raise UsageError(
                    f"raydlio cannot honour a different {flag} for each program of `A : B`",
                    "Each may have its own -n, -host, -wdir, -env and -x.",
                )
            setattr(first, name, value)
    return later


def _command(words: Sequence[str]) -> Sequence[str]:
    return words[1:] if words[:1] == ["--"] else words


def _pairs(words: Iterable[str] | None) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words or ())}
