"""Tells which facts of `surface` a checkout's manual shows. Only those are promised."""

import ast
import re
from pathlib import Path

_TRAINING = "results own-loader own-data checkpointing storage mlperf loaders"
PAGES_OF = {
    "Result": _TRAINING,
    "Plan": "results loaders",
    "CheckpointResult": "results checkpointing storage mlperf",
    "CheckpointPlan": "checkpointing",
    "KvCacheResult": "results kvcache storage",
    "ModelLoadResult": "results model-load storage",
    "MaxSearch": "finding-limits",
    "Sweep": "finding-limits",
    "MaxRateSearch": "finding-limits kvcache",
    "Repeated": "reports",
    "Comparison": "reports",
    "Report": "reports",
    "Mix": "mix",
    "Suite": "suite",
    "SuitePlan": "suite",
    "Inspection": "own-data",
    "Health": "hosts",
    "ClusterStatus": "hosts",
    "Execution": "mpirun",
    "Program": "mpirun",
    "Handle": "clusters",
    "Progress": "clusters",
    "Workload": "workloads python formats checkpointing loaders",
    "Observer": "python",
    "formats": "formats",
    "storage": "formats",
}
"""The pages that describe each class. A word on another page means something else."""
SHARED_KEYS = {"format_version", "kind", "status", "error", "results_path", "started_at"}
SHARED_KEYS |= {"ended_at", "warnings", "code", "message", "hint", "label", "meta", "to_dict"}
SHARED_KEYS |= {"result", "note", "text"}  # An exception's, and an observer's.
_SEGMENT = re.compile(r"\w+")


class Manual:
    def __init__(self, checkout):
        self.checkout = Path(checkout)
        pages = [self.checkout / "README.md", *self.checkout.glob("docs/*.md")]
        self._words = {page.stem: _words_in_code(page.read_text()) for page in pages}
        self.flags = set(re.findall(r"(?<![\w-])--?\w[\w-]*", "".join(map(Path.read_text, pages))))
        for script in self.checkout.glob("examples/**/*.py"):
            self._words[script.name] = set(_SEGMENT.findall(script.read_text()))
        self.words = set().union(*self._words.values())

    def shows(self, fact):
        """A function comes with all its keywords, since the manual points to `help()` for them."""
        path, _, value = fact.partition(" may be ")
        if " is a " in fact:
            return fact.split()[0] in self.words
        path, _, parameter = path.replace("()", "").partition("(")
        owner, *members = _SEGMENT.findall(path)
        if not members:
            return owner in self.words
        if owner in ("formats", "storage", "errors"):  # A plug-in's base class, under its module.
            members = members[1:]
        elif owner not in self.words:
            return False
        shown = SHARED_KEYS.union(*(self._words[page] for page in PAGES_OF.get(owner, "").split()))
        if parameter and not set(_SEGMENT.findall(parameter)[:1]) <= shown:
            return False
        return set(members) <= shown and (not value or value.strip("'") in self.words)

    def example_kind(self):
        """The module that "Add a kind" shows, with the imports of the test that it points to."""
        page = (self.checkout / "docs/add-a-kind.md").read_text()
        *definitions, usage = re.findall(r"```python\n(.*?)```", page, re.S)
        used = set(_SEGMENT.findall("".join(definitions) + usage))
        imports = []
        for node in ast.parse((self.checkout / "tests/kinds/test_toy_kind.py").read_text()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                node.names = [each for each in node.names if (each.asname or each.name) in used]
                if node.names and node.names[0].name != "csv":  # There it is a keyword.
                    imports.append(f"{ast.unparse(node)}\n")
        return "\n\n".join(["".join(imports), *definitions])


def _words_in_code(page):
    code = re.findall(r"```.*?```|`[^`]+`", page, re.S)
    return set(_SEGMENT.findall(" ".join(code)))
