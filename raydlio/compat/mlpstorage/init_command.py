"""`init`: a results folder that files its runs by division, organization and system."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime

import yaml

import raydlio
from raydlio.compat.mlpstorage.places import ORGANIZATION_FILE, organization_of
from raydlio.config.flags import add_json
from raydlio.config.locations import normalize_location
from raydlio.config.parser import Parser
from raydlio.errors import UsageError
from raydlio.output.printing import show


def main(words: Sequence[str]) -> int:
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
