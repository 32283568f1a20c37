"""The manual's tables of figures. A page asks for one with a pair of comments:

    <!-- figures: barrier barrier_hosts -->
    <!-- end of figures -->

The first names benchmarks, or one of the layouts in `LAYOUTS`.
"""

import re
from functools import partial

from benchmarks.common import record
from benchmarks.common.figure import shown
from benchmarks.common.options import Refused

MARKED = re.compile(r"(<!-- figures: ([\w -]+) -->\n).*?(<!-- end of figures -->)", re.S)
HEADLINES = (
    "Cases that pass or fail as with the real loader",
    "Failing cases in which raydlio named the fault",
    "Cases with the AU within tolerance",
    "cosmoflow a100 accelerators held at the bar, cached",
    "100 KB files, 4 threads, beside DLIO",
    "CPU time, unet3d",
    "CPU time, resnet50",
    "A rank's memory, unet3d",
    "A rank's memory, cosmoflow",
)


def pages():
    return [record.CHECKOUT / "README.md", *sorted(record.CHECKOUT.glob("docs/*.md"))]


def stale_pages():
    """The new text of each page whose tables differ from the figures."""
    runs = record.read()
    texts = {page: page.read_text(encoding="utf-8") for page in pages()}
    return {page: new for page, old in texts.items() if (new := filled(old, runs)) != old}


def filled(text, runs):
    def fill(match):
        if layout := LAYOUTS.get(match[2]):
            return f"{match[1]}{layout(runs)}\n{match[3]}"
        return f"{match[1]}{_with_sources(_runs_of(match[2].split(), runs))}\n{match[3]}"

    return MARKED.sub(fill, text)


def _runs_of(names, runs):
    if missing := set(names) - {run.benchmark for run in runs}:
        raise Refused(f"a page shows {', '.join(sorted(missing))}, which has no recorded figures")
    return [run for name in names for run in runs if run.benchmark == name]


def _with_sources(runs):
    rows = [
        (figure.what, *figure.cells(), str(number) if len(runs) > 1 else "")
        for number, run in enumerate(runs, 1)
        for figure in run.figures
    ]
    return f"{markdown(('What', 'raydlio', 'Peer', 'Ratio', 'Run'), rows)}\n\n{_sources(runs)}"


def _sources(runs):
    lines = [f"`{run.command}`: {_circumstances(run)}" for run in runs]
    if len(lines) == 1:
        return lines[0]
    return "\n".join(f"{number}. {line}" for number, line in enumerate(lines, 1))


def _circumstances(run):
    wording = {"cpu": "{}", "cores": "{} cores", "memory_gib": "{} GiB", "raydlio": "raydlio {}"}
    facts = [form.format(run.machine[key]) for key, form in wording.items() if key in run.machine]
    return f"{', '.join([*facts, run.date])}. {run.note}".strip()


def markdown(header, rows):
    """Without the columns that are empty."""
    used = [at for at in range(len(header)) if any(row[at] for row in rows)]
    lines = [f"| {' | '.join(row[at] for at in used)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(used), *lines[1:]])


def _headlines(runs):
    figures = {figure.what: figure for run in runs for figure in run.figures}
    rows = [(what, *figures[what].cells()) for what in HEADLINES]
    return markdown(("What", "raydlio", "Peer", "Ratio"), rows)


def _grid(runs, title, cell_of):
    """A table of the figures to which `cell_of` gives a row, a column and a text. Then the rest."""
    grid, sources, rest = {}, {}, []
    for number, run in enumerate(runs, 1):
        source = str(number) if len(runs) > 1 else ""
        for figure in run.figures:
            if cell := cell_of(figure):
                row, column, text = cell
                grid.setdefault(row, {})[column] = f"**{text}**" if figure.met is False else text
                sources.setdefault(row, {})[source] = None
            else:
                rest.append((figure.what, *figure.cells(), source))
    columns = list(dict.fromkeys(name for row in grid.values() for name in row))
    header = (title, *(f"`{name}`" for name in columns), "Run")
    rows = [
        (name, *(row.get(each, "") for each in columns), ", ".join(sources[name]))
        for name, row in grid.items()
    ]
    others = [markdown(("What", "raydlio", "Peer", "Ratio", "Run"), rest)] if rest else []
    return "\n\n".join([markdown(header, rows), *others, _sources(runs)])


def _fidelity_grid(runs):
    def cell_of(figure):
        cell = re.fullmatch(r"AU, (\S+), (\S+)", figure.what)
        return cell and (f"`{cell[1]}`", cell[2], f"{figure.value:.1f} / {figure.peer_value:.1f}")

    return _grid(_runs_of(["fidelity"], runs), "Loader", cell_of)


def _engine_grid(benchmark, runs):
    def cell_of(figure):
        row, is_cell, condition = figure.what.rpartition("; ")
        values = (figure.value, figure.peer_value)
        text = " / ".join(shown(value) for value in values if value is not None)
        return is_cell and (f"{row}, {figure.unit}" if figure.unit else row, condition, text)

    return _grid(_runs_of([benchmark], runs), "What", cell_of)


LAYOUTS = {
    "headlines": _headlines,
    "fidelity-grid": _fidelity_grid,
    **{
        f"{name}-grid": partial(_engine_grid, name)
        for name in ("checkpoint_engines", "kvcache_engines", "loading_engines")
    },
}
