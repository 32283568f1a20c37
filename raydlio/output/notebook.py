"""A result as a notebook shows it."""

from collections.abc import Sequence
from html import escape

from raydlio.output.terminal import summary
from raydlio.output.text import printable
from raydlio.results.base import Outcome
from raydlio.results.kinds import view_of
from raydlio.results.search import Search
from raydlio.results.view import Table


def mime_bundle(result: Outcome) -> dict[str, str]:
    view, text = view_of(result), summary(result)
    tables, rest = "", text
    if isinstance(result, Search) and view.preface:  # That is its table of trials, as text.
        tables, rest = "".join(map(_table, view.tables)), text.replace(f"{view.preface}\n", "")
    markup = f"<p><b>{_shown(view.verdict.headline)}</b></p>{tables}<pre>{_shown(rest)}</pre>"
    return {"text/plain": printable(text), "text/html": markup}


def _table(table: Table) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_shown(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(row("td", cells) for cells in table.rows)
    return f"<table><thead>{row('th', table.head)}</thead><tbody>{body}</tbody></table>"


def _shown(text: str) -> str:
    return escape(printable(text))
