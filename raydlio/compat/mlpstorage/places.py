"""Where mlpstorage puts data, checkpoints and results, and its `init` command."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import yaml

import raydlio
from raydlio.config.environment import collect_environment
from raydlio.config.flags import add_json
from raydlio.config.locations import NULL, normalize_location
from raydlio.config.origin import input_file
from raydlio.config.parser import Parser
from raydlio.config.presets import presets
from raydlio.config.textfile import read_text
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError, UsageError
from raydlio.output.printing import show

# mlpstorage's is in the temporary folder, which a restart may empty. The working directory would
# hide runs from a `reports reportgen` typed elsewhere, and may be on the storage under test.
DEFAULT_RESULTS = "~/mlperf_storage_results"
ORGANIZATION_FILE = "mlperf-results.yaml"  # What `init` leaves in a results folder.
_VARIABLE_FLAGS = ("data_dir", "results_dir", "checkpoint_folder", "systemname")


def fill_from_variables(arguments: Namespace) -> None:
    for name in _VARIABLE_FLAGS:
        if getattr(arguments, name, "") is None:
            # v3 has renamed them from MLPERF_.
            values = (os.environ.get(f"{tool}_{name.upper()}") for tool in ("MLPSTORAGE", "MLPERF"))
            setattr(arguments, name, next(filter(None, values), None))


def data_folder(data_dir: str, model: str) -> str:
    folder = data_dir.strip().rstrip("/")
    models = tuple(preset.model for preset in presets() if preset.kind == "training")
    # After a trailing slash mlpstorage adds the model even so, and may have left data there.
    is_doubled = data_dir.endswith("/") and os.path.isdir(os.path.join(data_dir, model, "train"))
    return folder if folder.endswith(models) and not is_doubled else under(data_dir, model)


def under(folder: str, name: str) -> str:
    if normalize_location(folder) == NULL:
        return NULL
    return f"{folder.strip().rstrip('/')}/{name}"


def object_settings(arguments: Namespace) -> dict[str, str]:
    """The storage keys of v3's `object`, from the `.env` and this process's variables."""
    sent = collect_environment(exports=arguments.env or (), env_file=arguments.env_file).values
    variables = {
        "storage.storage_root": "BUCKET",
        "storage.storage_library": "STORAGE_LIBRARY",
        "storage.storage_options.uri_scheme": "STORAGE_URI_SCHEME",
    }
    settings = {"storage.storage_type": "s3"}
    for key, name in variables.items():
        if value := (sent.get(name) or os.environ.get(name, "")).strip():
            settings[key] = value.rstrip(":/") if name == "STORAGE_URI_SCHEME" else value
    return settings


def results_root(arguments: Namespace) -> str:
    given = arguments.results_dir
    return normalize_location(DEFAULT_RESULTS if given is None else given)


def results_parent(
    arguments: Namespace, mode: str | None, benchmark: str, model: str, verb: str
) -> str:
    """The folder in which each run gets one named after its time."""
    root = results_root(arguments)
    if root == NULL:
        return root
    levels = [benchmark, model, verb] if benchmark != "checkpointing" else [benchmark, model]
    if mode and (organization := organization_of(root)):
        if not arguments.systemname:
            raise UsageError(f"{root} is filed by system, as `init` set it up", "Add --systemname.")
        system = _folder_name(arguments.systemname, "--systemname")
        levels = [mode, organization, "results", system, *levels]
    return "/".join([root, *levels])


def organization_of(root: str) -> str | None:
    if not os.path.isfile(input_file(path := os.path.join(root, ORGANIZATION_FILE))):
        return None
    document = parse_yaml(read_text(path, "results folder's settings"), path)
    if not isinstance(document, Mapping) or not isinstance(document.get("orgname"), str):
        raise ConfigError(f"{path} has no orgname", "Add `orgname: NAME`, or remove the file.")
    return _folder_name(document["orgname"], f"orgname in {path}")


def _folder_name(name: str, what: str) -> str:
    if not re.fullmatch(r"[^/\x00-\x1f]+", name) or name in (".", ".."):
        raise UsageError(f"{what} is {name!r}", "It names one folder, so it can have no slash.")
    return name


def init_main(words: Sequence[str]) -> int:
    """`init`: a results folder that files its runs by division, organization and system."""
    parser = Parser(prog="raydlio init", description="Set up a results folder as mlpstorage does.")
    parser.add_argument("orgname", help="the submitting organization")
    parser.add_argument("path", nargs="?", default="~/mlpstorage-results", help="%(default)s")
    add_json(parser)
    arguments = parser.parse_args(words)
    root = normalize_location(arguments.path)
    initialize(root, arguments.orgname)
    text = (
        f"{root} holds the results of {arguments.orgname}.\n"
        f"Give each command --results-dir {root} and --systemname NAME."
    )
    show({"orgname": arguments.orgname, "results_dir": root}, text, arguments.json)
    return 0


def initialize(root: str, organization: str) -> None:
    """Does nothing to a folder that is already this organization's."""
    if not re.fullmatch(r"[A-Za-z0-9._-]+", organization) or organization in (".", ".."):
        raise UsageError(
            f"the organization is {organization!r}", "Use letters, digits, dots, dashes and `_`."
        )
    if "://" in root:
        raise UsageError(f"{root} is not a folder", "A submission's results are on a filesystem.")
    if (owner := organization_of(root)) == organization:
        return
    if owner:
        raise UsageError(f"{root} is already set up for {owner}", "Use another folder.")
    settings = {
        "mlperf_results_version": 1,
        "orgname": organization,
        "initialized_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "initialized_by": f"raydlio {raydlio.__version__}",
    }
    try:
        if not os.path.isdir(root):
            os.mkdir(root)  # Not its parents: a missing one is more likely a missing mount.
        if set(os.listdir(root)) - {"lost+found"}:
            raise UsageError(f"{root} is not empty", "Use a new or an empty folder.")
        with open(os.path.join(root, ORGANIZATION_FILE), "x", encoding="utf-8") as file:
            yaml.safe_dump(settings, file, sort_keys=False)
    except OSError as error:
        raise UsageError(
            f"cannot set up {root}: {error.strerror}",
            "Name a folder whose parent exists and can be written.",
        ) from None
