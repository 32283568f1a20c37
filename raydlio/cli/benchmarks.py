"""The commands that measure: each kind's own, and those that serve any kind."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raydlio.cli.command import Command, Task, add_settings, command
from raydlio.config.flags import given_flags
from raydlio.config.parser import Handler, Parser
from raydlio.config.settings import Settings, option
from raydlio.config.value_types import Duration, HowMany, WithUnit
from raydlio.errors import UsageError
from raydlio.output.printing import BELOW_THE_BAR, note, show, show_result

if TYPE_CHECKING:
    from raydlio.runner.benchmark import Benchmark, Planned
    from raydlio.runner.run import Work


class KindFlag(Settings, group="kind"):
    kind: str | None = option(
        "a kind, by its name or its command (default: the one that the other flags describe)",
        default=None,
    )


class PlanFlag(Settings, group="what to do"):
    what_if: bool = option("print the plan and start nothing", default=False)


class RepeatFlags(PlanFlag, group="what to do"):
    repeat: HowMany | None = option("run N times, for a mean and its 95% interval", default=None)
    strict: bool = option("exit with 3 if the result falls short of its bar", default=False)


class RunFlags(RepeatFlags, group="what to do"):
    sweep: list[str] | None = option(
        "run a trial for each value of a setting, such as num_client_hosts, or of a workload key",
        default=None,
        nargs="+",
        action="extend",
        metavar="KEY=A,B,C",
    )
    trial_seconds: WithUnit[Duration | None] = option(
        "the length of a sweep's trials, where they are cut short (default: 10)", default=None
    )

    def check(self) -> None:
        if self.sweep and self.repeat is not None:
            raise UsageError("--repeat cannot go with --sweep", "Leave one of them out.")
        if self.trial_seconds is not None and not self.sweep:
            raise UsageError("--trial-seconds goes with --sweep", "Leave it out.")


def kind_commands(first_word: str | None) -> list[Command]:
    """That of the kind which the word names, or else all of them."""
    from raydlio.runner.benchmark import benchmarks, find_benchmark

    named = find_benchmark(first_word or "")
    kinds = [named] if named and named.command == first_word else benchmarks()
    return [
        Command(
            kind.command,
            kind.summary,
            Task.MEASURE,
            partial(_build, kind),
            is_of_plug_in=kind.is_of_plug_in,
        )
        for kind in kinds
    ]


def _build(kind: Benchmark[Any, Any], parser: Parser) -> Handler:
    add_settings(parser, kind.settings, RunFlags)
    return partial(_run, kind)


def _run(kind: Benchmark[Any, Any], arguments: Namespace) -> int:
    from raydlio.runner.benchmark import settings_for
    from raydlio.runner.trials import is_not_poor

    flags, given = (
        RunFlags(**given_flags(arguments, RunFlags)),
        given_flags(arguments, kind.settings),
    )
    meets_bar, bar = kind.meets_bar, "--strict"
    if kind.gate in given and not flags.strict:
        meets_bar, bar = is_not_poor, kind.settings.options()[kind.gate].label
        flags = replace(flags, strict=True)
    if flags.sweep:
        return _sweep(kind, given, flags, arguments.json)
    settings = settings_for(kind, given)
    if flags.what_if:
        _show_plan(kind.planned(settings), arguments.json, flags.repeat)
        return 0
    with ExitStack() as stack:
        new_run = partial(kind.new_run, kind.completed(settings, stack))
        return _measure(new_run, kind.command_line(settings), meets_bar, flags, arguments.json, bar)


def _sweep(kind: Benchmark[Any, Any], given: dict[str, Any], flags: RunFlags, as_json: bool) -> int:
    from raydlio.studies.search.sweep import Sweeping, parse_sweeps

    with ExitStack() as stack:
        sweep = Sweeping(kind, given, parse_sweeps(flags.sweep or ()), flags.trial_seconds, stack)
        if flags.what_if:
            _show_plan(sweep.planned(), as_json)
            return 0
        trials = show_result(sweep.run, as_json).trials
    return BELOW_THE_BAR if flags.strict and not any(trial.passed for trial in trials) else 0


def _measure(
    new_work: Callable[[], Work[Any]],
    command: str,
    meets_bar: Callable[[Any], bool],
    flags: RepeatFlags,
    as_json: bool,
    bar: str = "--strict",
) -> int:
    from raydlio.results.kinds import view_of

    if flags.repeat is None:
        results = [show_result(new_work().repeated_by(command).run, as_json)]
    else:
        from raydlio.studies.repeat import Repeating

        repeating = Repeating(flags.repeat, lambda: new_work().repeated_by(command))
        show_result(repeating.run, as_json)
        results = repeating.results
    for result in results:
        if flags.strict and not meets_bar(result):
            view = view_of(result)
            note(f"{bar} fails this: {view.shortfall or view.verdict.headline}")
            return BELOW_THE_BAR
    return 0


def _show_plan(planned: Planned, as_json: bool, repeat: int | None = None) -> None:
    for text in (*planned.notes, *([f"--repeat would run this {repeat} times."] if repeat else [])):
        note(text)
    show(planned.plan, planned.text, as_json)


@command("plan", "show steps, sizes and bandwidth; starts nothing", Task.PREPARE)
def _plan(parser: Parser) -> Handler:
    from raydlio.runner.benchmark import benchmarks, choose_benchmark, settings_for

    models = [kind.settings for kind in benchmarks()]
    add_settings(parser, KindFlag, *models)

    def plan(arguments: Namespace) -> None:
        given = given_flags(arguments, *models)
        kind = choose_benchmark(given, arguments.kind)
        _show_plan(kind.planned(settings_for(kind, given)), arguments.json)

    return plan


@command("find-max", "find the highest load that still meets the bar", Task.MEASURE)
def _find_max(parser: Parser) -> Handler:
    from raydlio.runner.benchmark import benchmarks, choose_benchmark, settings_for
    from raydlio.runner.trials import is_not_poor
    from raydlio.studies.search.find_max import FindMax

    models = [kind.load.model for kind in benchmarks() if kind.load]
    add_settings(parser, KindFlag, RepeatFlags, *models)

    def find_max(arguments: Namespace) -> int:
        given, flags = given_flags(arguments, *models), RepeatFlags.among(vars(arguments))
        kind = choose_benchmark(given, arguments.kind, searching=True)
        with ExitStack() as stack:
            settings = kind.completed(asked := settings_for(kind, given, searching=True), stack)
            if flags.what_if:
                _show_plan(FindMax(kind, settings).planned(), arguments.json, flags.repeat)
                return 0
            command = kind.command_line(asked, searching=True)
            return _measure(
                partial(FindMax, kind, settings), command, is_not_poor, flags, arguments.json
            )

    return find_max


@command("mix", "run jobs alone and together, and show what each loses", Task.MEASURE)
def _mix(parser: Parser) -> Handler:
    from raydlio.studies.mix.run import Mixing, MixSettings, plan_of

    add_settings(parser, MixSettings, PlanFlag)

    def mix(arguments: Namespace) -> None:
        with ExitStack() as stack:
            mixing = Mixing(MixSettings.among(given_flags(arguments, MixSettings)), stack)
            if arguments.what_if:
                _show_plan(plan_of(mixing), arguments.json)
            else:
                show_result(mixing.run, arguments.json)

    return mix


@command("suite", "size, run and clean up every benchmark, within a budget", Task.START)
def _suite(parser: Parser) -> Handler:
    from raydlio.studies.suite.plan import plan_summary
    from raydlio.studies.suite.run import plan_suite, suite
    from raydlio.studies.suite.settings import SuiteSettings

    add_settings(parser, SuiteSettings, PlanFlag)

    def evaluate(arguments: Namespace) -> None:
        given = given_flags(arguments, SuiteSettings)
        if arguments.what_if:
            plan = plan_suite(**given)
            show(plan, plan_summary(plan), arguments.json)
        else:
            show_result(partial(suite, **given), arguments.json)

    return evaluate


@command("demo", "generate, run and report a small workload here", Task.START)
def _demo(parser: Parser) -> Handler:
    from raydlio.api.demo import DemoSettings, demo

    add_settings(parser, DemoSettings)

    def demonstrate(arguments: Namespace) -> None:
        show_result(partial(demo, **given_flags(arguments, DemoSettings)), arguments.json)

    return demonstrate
