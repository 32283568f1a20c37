"""The files of cluster/."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "cluster"


def load(name):
    """Its last document: a manifest's first is its service account."""
    return list(yaml.safe_load_all((FOLDER / name).read_text()))[-1]
