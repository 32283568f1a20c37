"""The commands, code and links in the README and the manual, checked against the product."""

import ast
import contextlib
import inspect
import re
import shlex
import string
import typing
from argparse import ArgumentParser
from pathlib import Path

import pytest

import raydlio
from raydlio.cli.main import build_parser
from raydlio.config.models.presets import preset_named
from raydlio.config.models.settings import is_model_path
from raydlio.config.overrides import parse_params
from raydlio.config.workload_settings import WorkloadSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", page.read_text(), re.S | re.M)


def commands(page):
    """The words after each `raydlio` in a page's shell blocks, with its variables filled in."""
    variables = {}
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            text = string.Template(line).safe_substitute(variables)
            if assigned := re.fullmatch(r'(\w+)="([^"]*)"\s*(#.*)?', text):
                variables[assigned[1]] = assigned[2]
                continue
            lexer = shlex.shlex(text, posix=True, punctuation_chars="&|;<>")
            lexer.whitespace_split = True
            words, at = [*lexer, ";"], 0
            for end, word in enumerate(words):
                if set(word) <= set("&|;<>") and word:
                    yield from _after_raydlio(words[at:end])
                    at = end + 1


def _after_raydlio(words):
    for at, word in enumerate(words):
        begins = all("=" in each for each in words[:at]) or words[at - 1] == "--"
        if begins and word.rpartition("/")[2] == "raydlio":
            yield words[at + 1 :]
            return


class Parsed(Exception):
    pass


def parse(words, monkeypatch):
    """Raises `UsageError` for a flag, a preset or a key that the product does not know."""
    arguments = build_parser().parse_words(words)
    if hasattr(arguments, "words"):  # Another tool's grammar: stop once that has parsed its flags.
        parse_known = ArgumentParser.parse_known_args

        def stop(parser, words, namespace=None):
            unknown = [word for word in parse_known(parser, words)[1] if word.startswith("-")]
            assert not unknown
            raise Parsed

        with monkeypatch.context() as patch, contextlib.suppress(Parsed):
            patch.setattr(ArgumentParser, "parse_known_args", stop)
            for run in {"execute", "mpirun"} & set(raydlio.__all__):
                patch.setattr(f"{getattr(raydlio, run).__module__}.{run}", _stop)
            arguments.handler(arguments)
    elif words[0] == "checkpoint" and "/" in (arguments.model or ""):  # The reader's own config.
        raydlio.Workload().override(parse_params(arguments.params or ()))
    elif hasattr(arguments, "config") and getattr(arguments, "model", None):
        if getattr(arguments, "cache_dir", None):
            assert is_model_path(arguments.model) or preset_named(arguments.model)
        elif not getattr(arguments, "model_dir", None):
            WorkloadSettings.among(vars(arguments)).required_workload()
    elif getattr(arguments, "params", None):
        raydlio.Workload().override(parse_params(arguments.params))


def _stop(*_, **__):
    raise Parsed


@each_page
def test_every_command_parses(page, monkeypatch):
    for words in commands(page):
        if "--help" not in words and "--version" not in words:
            parse(words, monkeypatch)


@pytest.mark.parametrize(
    "stale", ["run --modle unet3d", "run -m unet4d", "demo -p train.epoks=1", "dlio --nosuch"]
)
def test_a_stale_command_is_caught(stale, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(f'```sh\nW="{stale}"\ncd x && raydlio $W  # a\n```\n')
    (words,) = commands(page)
    with pytest.raises((raydlio.UsageError, AssertionError)):
        parse(words, monkeypatch)


@each_page
def test_python_examples_use_real_names_and_keywords(page):
    for node in (node for block in blocks(page, "python") for node in ast.walk(ast.parse(block))):
        called = node.func if isinstance(node, ast.Call) else node
        if isinstance(called, ast.Attribute) and getattr(called.value, "id", "") == "raydlio":
            verb = getattr(raydlio, called.attr)
            if isinstance(node, ast.Call) and inspect.isfunction(verb):
                assert {each.arg for each in node.keywords} - {None} <= _keywords(verb)


def _keywords(verb):
    names = set()
    for name, parameter in inspect.signature(verb).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(
                eval(parameter.annotation, inspect.unwrap(verb).__globals__)
            )
            names |= options.__optional_keys__
        names.add(name)
    return names


@each_page
def test_links_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        path, _, anchor = target.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            slugs = (re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)
            assert anchor in slugs, target


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/(?:reference/)?([\w-]+\.md)\)", PAGES[0].read_text()))
    assert {page.name for page in PAGES[1:]} <= listed
