"""A suite writes only folders itself. Each part keeps its own record in one of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from raydlio.rank.cleaning import SUITES_DATA
from raydlio.runner.benchmark import benchmarks
from raydlio.storage.base import Storage
from raydlio.workspace.file_list import NAME, FileList, clue_named, listed_names
from raydlio.workspace.recipe import File, Match, Recipe
from raydlio.workspace.record import LeaseRecord


@dataclass(frozen=True)
class SuiteRecipe(Recipe):
    what = SUITES_DATA
    parts: list[str]

    def names(self, key: str) -> bool:
        return False

    def match(self, file: File) -> Match:
        return Match.FOREIGN

    def folders(self) -> Sequence[str]:
        return self.parts

    @classmethod
    def clue(cls, key: str) -> tuple[str, str] | None:
        return clue_named(NAME, key)

    @classmethod
    def recover(cls, storage: Storage, clues: Collection[str]) -> Iterator[LeaseRecord]:
        names = listed_names(storage) or []
        if parts := [name.removesuffix("/*") for name in names if name.endswith("/*")]:
            yield cls(parts).recovered(None)


def all_recipes() -> list[type[Recipe]]:
    """Of everything that raydlio, or a kind of another package, writes."""
    of_kinds = (recipe for kind in benchmarks() for recipe in kind.recipes)
    return [*dict.fromkeys(of_kinds), SuiteRecipe, FileList]
