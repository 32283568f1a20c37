"""`dlio_benchmark`'s command line, without Hydra."""

from __future__ import annotations

import os
import re
from argparse import SUPPRESS, Namespace
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any, get_args

from raydlio.compat import flags
from raydlio.compat.dlio.folder import FolderLayout
from raydlio.compat.execution import execute, preview
from raydlio.compat.request import ToolRequest
from raydlio.config.flags import given_flags
from raydlio.config.origin import began, input_file, variable
from raydlio.config.overrides import parse_params
from raydlio.config.parser import Parser
from raydlio.config.parsing.layers import apply
from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError, UsageError
from raydlio.launch.options import Binding, Launch
from raydlio.output.printing import note
from raydlio.runner.settings import RunSettings

_USAGE = "%(prog)s workload=NAME [++workload.KEY=VALUE ...] [++hydra.run.dir=DIR] [FLAGS]"
_DESCRIPTION = """\
dlio_benchmark's command, on Ray. Leave mpirun out, and give its -np and hosts here."""
_DEFAULT_RUN_DIR = "hydra_log/${workload.model.name}/${now:%Y-%m-%d}-${now:%H-%M-%S}"
_LAUNCHER_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_OVERRIDE = re.compile(r"\+|workload[.=]|hydra[./].*=")
_HYDRA_GROUP = re.compile(r"[+~]*hydra/")

# DLIO's names for MLPerf's checkpoint models. Its files leave the number of copies to the ranks.
_SIZED_BY_RANKS = ("llama_8b_zero3", "llama_70b_zero3", "llama_405b", "llama_1t")


def main(words: Sequence[str]) -> int:
    parser = flags.new_parser("dlio", _USAGE, _DESCRIPTION)
    parser.add_argument(
        "--config-dir", "-cd", "--config-path", "-cp", metavar="D", help="holds workload/NAME.yaml"
    )
    parser.add_argument("--cfg", "-c", choices=["job", "all"], help="print the config and stop")
    parser.add_argument("--strict", action="store_true", help="exit 3 if AU is below the bar")
    flags.add_job(parser)
    _add_mpirun_spellings(parser)
    # Hydra's overrides may follow --hosts, which would take them for hosts.
    overrides = [word for word in words if _OVERRIDE.match(word)]
    if not all("=" in word for word in overrides):
        overrides = []  # A value is a word of its own, so the order matters.
    arguments, rest = flags.parse(parser, [word for word in words if word not in overrides])
    request = translate(arguments, [*overrides, *rest])
    if not arguments.cfg:
        _refuse_mpirun()
    if arguments.what_if or arguments.cfg:
        preview(request, arguments.json, with_config=bool(arguments.cfg))
        return 0
    return execute(request, arguments.json, strict=arguments.strict)


def translate(arguments: Namespace, overrides: Sequence[str]) -> ToolRequest:
    if any(word.startswith("~") and not _HYDRA_GROUP.match(word) for word in overrides):
        raise ConfigError("Hydra's ~KEY, which deletes a key, is not supported", "Set its value.")
    params = parse_params([word for word in overrides if not _HYDRA_GROUP.match(word)])
    name = params.pop("workload", None)
    if not name:
        raise UsageError("no workload is given", "Add workload=NAME, such as workload=unet3d_h100.")
    run_dir = params.pop("hydra.run.dir", _DEFAULT_RUN_DIR)
    config_folder = params.pop("hydra.output_subdir", ".hydra")
    if not re.fullmatch(r"\.?\w[\w.-]*", config_folder):
        raise UsageError(f"hydra.output_subdir is {config_folder!r}", "Give a folder's name.")
    launch = RunSettings(**given_flags(arguments, Launch))
    asked = arguments.num_accelerators
    ranks = launch.ranks(arguments.num_processes if asked is None else asked, "-np", 1)
    workload = _named_workload(name, arguments.config_dir, ranks).override(params)
    return ToolRequest(
        workload=workload,
        ranks=ranks,
        launch=launch,
        layout=FolderLayout(
            parent=workload.output.folder or _interpolated(run_dir, workload),
            exact=True,
            config_name=name,
            config_folder=None if config_folder == "null" else config_folder,
        ),
        host_memory_gib=arguments.client_host_memory_in_gb,
        overwrite=arguments.overwrite,
    )


def _add_mpirun_spellings(parser: Parser) -> None:
    """For those who move mpirun's flags here as they are."""

    def add(*names: str, **settings: Any) -> None:
        parser.add_argument(*names, default=SUPPRESS, help=SUPPRESS, **settings)

    add("-n", "--n", "--np", dest="num_processes", type=int)
    add("-H", "-host", "--host", "-hosts", dest="hosts", action="append")
    add("-hostfile", "-machinefile", "--machinefile", "-f", dest="hostfile")
    add("-N", "-npernode", "--npernode", "-ppn", "--ppn", dest="accelerators_per_host", type=int)
    add("-bind-to", dest="bind_to", choices=get_args(Binding))
    flags.add_unused(
        parser, {("--mca", "-mca"): 2, ("-oversubscribe",): 0, ("-allow-run-as-root",): 0}
    )


def _interpolated(text: str, workload: Workload) -> str:
    now = began()

    def value(match: re.Match[str]) -> str:
        kind, _, rest = match[1].partition(":")
        if kind == "now":
            return now.strftime(rest)
        if kind == "oc.env" and (value := variable(rest)) is not None:
            return value
        if kind in ("workload.model", "workload.model.name"):
            return workload.model.name
        raise ConfigError(
            f"hydra.run.dir has {match[0]}, which cannot be filled in",
            "Write the value, or use ${now:FORMAT}, ${oc.env:NAME} or ${workload.model.name}.",
        )

    return re.sub(r"\$\{([^}]*)\}", value, text)


def _refuse_mpirun() -> None:
    """Each of its processes would run the whole benchmark, and compete with the others."""
    for name in (*_LAUNCHER_SIZES, "SLURM_STEP_NUM_TASKS"):
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            launcher = "srun" if name.startswith("SLURM") else "mpirun"
            raise UsageError(
                f"{launcher} started {size} copies of this command ({name} is {size}), "
                "but raydlio starts its ranks itself",
                f"Leave {launcher} out: raydlio dlio -np {size} --hosts HOSTS workload=NAME ...",
            )


def _named_workload(name: str, config_dir: str | None, ranks: int) -> Workload:
    """What `workload=NAME` means: a user's file, a job of DLIO's, or one of MLPerf's presets."""
    name = re.sub(r"\.ya?ml$", "", name)
    stem = os.path.join(os.path.expanduser(config_dir or ""), "workload", name)
    for path in (f"{stem}.yaml", f"{stem}.yml") if config_dir else ():
        if os.path.exists(input_file(path)):
            # DLIO takes relative folders from the working directory, not from the file's.
            return replace(Workload.from_file(path), base_dir=None)
    text = (files(__package__) / "workloads.yaml").read_text("utf-8")
    jobs = {key.lower(): job for key, job in parse_yaml(text, "workloads.yaml").items()}
    spelt = name.lower().replace("-", "_")
    workload = _job(jobs, spelt) if spelt in jobs else _preset(spelt, ranks)
    if workload is None:
        where = f"{stem}.yaml does not exist, and " if config_dir else ""
        raise ConfigError(
            f"{where}no preset is named {name}",
            f"Give the folder that holds workload/{name}.yaml with --config-dir, or choose one of "
            f"{', '.join(sorted([*_preset_names(), *_SIZED_BY_RANKS, *jobs]))}.",
        )
    if config_dir:
        note(f"{stem}.yaml does not exist, so raydlio's own preset {spelt} is used.")
    return workload


def _job(jobs: dict[str, Any], name: str) -> Workload:
    settings = dict(jobs[name])
    like = settings.pop("like", None)
    return apply(_job(jobs, like) if like else Workload(), settings)


def _preset(name: str, ranks: int) -> Workload | None:
    found = _preset_names().get(name.replace("llama_", "llama3_").removesuffix("_zero3"))
    if found is None:
        return None
    workload = Workload.preset(*found)
    split = workload.model.parallelism
    if name in _SIZED_BY_RANKS and ranks % (split.tensor * split.pipeline) == 0:
        return workload.override({"model.parallelism.data": -1})
    if name.endswith("_datagen"):
        return workload.override({"workflow.generate_data": True, "workflow.train": False})
    return workload


def _preset_names() -> dict[str, tuple[str, str | None]]:
    names = {}
    for preset in (each for each in presets() if each.mlperf):
        model, both = preset.model.replace("-", "_"), (preset.model, preset.accelerator)
        names["_".join(filter(None, [model, preset.accelerator]))] = both
        if preset.accelerator:
            names.setdefault(f"{model}_datagen", both)
    return names
