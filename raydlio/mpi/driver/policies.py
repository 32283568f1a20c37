"""The values of --map-by, --rank-by and --bind-to, in Open MPI's notation."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NoReturn

from raydlio.errors import UsageError
from raydlio.rank.topology import LEVELS

_SYNONYMS = {"package": "socket", "board": "node", "thread": "hwthread"}
_OBJECTS = ", ".join(LEVELS)
_HINTS = {
    "--map-by": f"Use slot, node, {_OBJECTS} or ppr:N:OBJECT, and after it :PE=N, :SPAN, "
    ":OVERSUBSCRIBE or :HWTCPUS.",
    "--rank-by": f"Use slot, node, fill, span, {_OBJECTS}; an object may have :SPAN or :FILL.",
    "--bind-to": f"Use none, {_OBJECTS}.",
}


@dataclass(frozen=True, kw_only=True)
class Policy:
    map_by: str = "slot"
    """`slot`, `node` or a level of the CPUs."""
    per_host: int | None = None
    per_object: int | None = None
    """The N of `ppr:N:OBJECT`. Like `per_host`, it takes the place of the hosts' slots."""
    spans_hosts: bool = False
    cpus_per_rank: int | None = None
    cpu_level: str = "core"
    """What `cpus_per_rank` counts."""
    oversubscribe: bool | None = None
    """False forbids more ranks than slots, even where `wraps` would allow them."""
    wraps: bool = False
    """Hydra's way: each mention of a host takes its count or one rank, and then all start again."""
    rank_by: str | None = None
    rank_order: str | None = None
    """`span` or `fill`."""
    bind_to: str | None = None
    """None follows the mapping."""
    may_overload: bool = False

    @property
    def deals(self) -> bool:
        """Whether the hosts get one rank each in turn, whatever their counts."""
        return self.map_by == "node" or self.spans_hosts

    @property
    def follows_list(self) -> bool:
        """Whether the order of the hosts' mentions, repeats included, is that of the ranks."""
        return self.wraps and not self.deals

    @property
    def may_exceed_slots(self) -> bool:
        return self.wraps if self.oversubscribe is None else self.oversubscribe

    @property
    def binding(self) -> str | None:
        """The level of the CPUs that a rank is bound to."""
        if self.bind_to:
            return None if self.bind_to == "none" else self.bind_to
        if self.cpus_per_rank:
            return self.cpu_level
        return self.map_by if self.map_by in LEVELS else None

    @property
    def levels(self) -> set[str]:
        """The levels of CPU topology that the hosts must report."""
        named = {self.map_by, self.rank_by, self.binding} & {*LEVELS}
        return {*filter(None, named), self.cpu_level} if named else set()


def parse_policy(
    map_by: str | None = None,
    rank_by: str | None = None,
    bind_to: str | None = None,
    *,
    per_host: int | None = None,
    oversubscribe: bool | None = None,
) -> Policy:
    policy = Policy(oversubscribe=oversubscribe)
    if map_by is not None:
        policy = _with_mapping(policy, map_by)
    if per_host is not None:
        if isinstance(per_host, bool) or not hasattr(per_host, "__index__") or per_host < 1:
            raise UsageError(f"-N is {per_host!r}", "Give a whole number, 1 or more.")
        if policy.per_object or policy.per_host not in (None, per_host):
            raise UsageError("both -N and --map-by ppr are given", "Use one of them.")
        policy = replace(policy, per_host=int(per_host))
    if rank_by is not None:
        level, *order = _parts(rank_by)
        if level in ("span", "fill") and not order:
            policy = replace(policy, rank_order=level)
        elif level in ("slot", "node", *LEVELS) and order in ([], ["span"], ["fill"]):
            policy = replace(policy, rank_by=level, rank_order=next(iter(order), None))
        else:
            _refuse("--rank-by", rank_by)
    if bind_to is not None:
        level, *modifiers = _parts(bind_to)
        if level not in ("none", "node", *LEVELS):
            _refuse("--bind-to", bind_to)
        if not {*modifiers} <= {"overload-allowed", "overload", "if-supported"}:
            _refuse("--bind-to", bind_to)
        may_overload = any(each.startswith("overload") for each in modifiers)
        level = "none" if level == "node" else level
        policy = replace(policy, bind_to=level, may_overload=may_overload)
    return policy


def _with_mapping(policy: Policy, text: str) -> Policy:
    level, *modifiers = _parts(text)
    if level == "ppr" and len(modifiers) >= 2 and (count := _count(modifiers[0])):
        _, level, *modifiers = modifiers
        if level not in ("node", *LEVELS):
            _refuse("--map-by", text)
        if level == "node":
            policy, level = replace(policy, per_host=count), "slot"
        else:
            policy = replace(policy, per_object=count)
    if level not in ("", "slot", "node", *LEVELS):
        _refuse("--map-by", text)
    policy = replace(policy, map_by=level or "slot")
    for modifier in modifiers:
        if modifier.startswith("pe=") and (count := _count(modifier[3:])):
            policy = replace(policy, cpus_per_rank=count)
        elif modifier in ("oversubscribe", "nooversubscribe"):
            policy = replace(policy, oversubscribe=modifier == "oversubscribe")
        elif modifier in ("hwtcpus", "corecpus"):
            policy = replace(policy, cpu_level="hwthread" if modifier == "hwtcpus" else "core")
        elif modifier == "span":
            policy = replace(policy, spans_hosts=True)
        else:
            _refuse("--map-by", text)
    return policy


def _parts(text: str) -> list[str]:
    return [_SYNONYMS.get(part, part) for part in re.split("[:,]", text.strip().lower())]


def _count(text: str) -> int:
    return int(text) if re.fullmatch("[0-9]{1,6}", text) else 0


def _refuse(flag: str, text: str) -> NoReturn:
    raise UsageError(f"raydlio cannot honour {flag} {text[:80]}", _HINTS[flag])
