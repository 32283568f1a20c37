"""`raydlio --help`: the commands, grouped by task."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raydlio.config.parser import Commands, Parser

TASKS = {
    "start here": "demo suite inspect",
    "measure one workload": "run find-max checkpoint kvcache model-load mix",
    "prepare data": "presets plan datagen verify clean",
    "read results": "report compare",
    "use many hosts": "doctor cluster mpirun mpiexec exec",
    "about raydlio": "completion version",
}
OTHERS = "other tools' spellings"


def group_by_task(parser: Parser, commands: Commands) -> None:
    """argparse lists all commands in one group, so its entries are moved into several."""
    entries = {entry.dest: entry for entry in commands._choices_actions}
    parser._positionals._group_actions.remove(commands)
    for title, names in (*TASKS.items(), (OTHERS, " ".join(entries))):
        own = [entries.pop(name) for name in names.split() if name in entries]
        parser.add_argument_group(title)._group_actions.extend(own)
    parser._action_groups.sort(key=lambda group: group is parser._optionals)
