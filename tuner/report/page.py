"""report.html: a single file that can be read without a network or JavaScript."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from statistics import geometric_mean

import jinja2
from markupsafe import Markup, escape

from tuner import __version__
from tuner.engines import engine_named, served
from tuner.errors import BadInput
from tuner.progress import Listener
from tuner.records import Bench, Status, Warnings
from tuner.report import bench, charts, ladder, phrases
from tuner.report.builds import BuildsComparison, server_of
from tuner.report.charts import Chart
from tuner.report.effects import KnobEffects, by_configuration, knob_effects, tie_width
from tuner.report.logs import read_log
from tuner.report.quantizations import Quantizations, quantizations_of, speed_alone_note
from tuner.report.subjects import Row, Tuning, row_of, tunings_of_log, tunings_of_run
from tuner.store.builds_run import read_builds
from tuner.store.config_run import ConfigRun, read_any_run
from tuner.store.files import read_record, replace_file, write_record
from tuner.store.stored import BENCH, JOURNAL, MANIFEST, WARNINGS, StoredRun, read_warnings

REPORT = "report.html"
_SAVING = 0.98
"""Peaks of memory that are nearer than this can differ by chance."""


@dataclass(frozen=True)
class View:
    """One model's tuning, with the figures and charts that the template derives from it."""

    tuning: Tuning

    @cached_property
    def tie(self) -> float:
        """The largest relative difference in score that is shown as a tie."""
        return tie_width(self.tuning.rows)

    @cached_property
    def _reliable(self) -> list[Row]:
        """The configurations that never failed, fastest first, each with its mean score."""
        reliable = [
            replace(next(row for row in trials if row.score), score=geometric_mean(scores))
            for trials in by_configuration(self.tuning.rows)
            if (scores := [row.score for row in trials if row.score and row.status == Status.OK])
            and all(row.status in (Status.OK, Status.PRUNED) for row in trials)
        ]
        return sorted(reliable, key=lambda row: -(row.score or 0))

    @property
    def fastest(self) -> Row | None:
        return next(iter(self._reliable), None)

    @property
    def answer(self) -> Row | None:
        """The row to recommend: FINAL, or else the fastest configuration."""
        return self.tuning.final or self.fastest

    @property
    def knobs(self) -> list[KnobEffects]:
        return knob_effects(self.tuning.rows, self.tie)

    @cached_property
    def front(self) -> list[Row]:
        """The fastest configuration, then each that is the fastest to need clearly less memory."""
        front: list[Row] = []
        for row in self._reliable:
            least_mib = _SAVING * (front[-1].memory_mib or 0) if front else math.inf
            if row.memory_mib and row.memory_mib < least_mib:
                front.append(row)
        return front

    @property
    def charts(self) -> list[Chart]:
        band = None
        if self.fastest and self.fastest.score:
            band = (self.fastest.score * (1 - self.tie), self.fastest.score * (1 + self.tie))
        history = charts.history_chart(self.tuning.history, self.tie)
        return charts.trial_charts(self.tuning, self.front, band) + ([history] if history else [])

    def behind(self, row: Row) -> float | None:
        """Return the row's relative difference from the fastest score, or 0 if within noise."""
        if not (row.score and self.fastest and self.fastest.score):
            return None
        change = row.score / self.fastest.score - 1
        return change if abs(change) > self.tie else 0


@dataclass
class _Page:
    """What the template shows, by kind."""

    views: list[View] = field(default_factory=list)
    ladders: list[tuple[StoredRun, dict[str, str]]] = field(default_factory=list)
    benches: list[Bench] = field(default_factory=list)
    comparisons: list[BuildsComparison] = field(default_factory=list)
    quantizations: list[Quantizations] = field(default_factory=list)
    model_notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_run(self, folder: Path) -> None:
        self.warnings += read_warnings(folder)
        if builds := read_builds(folder):
            self.comparisons += [BuildsComparison(builds)] if builds.manifest.compared else []
        for whole in builds.runs if builds else [read_any_run(folder)]:
            self._add_whole(whole)

    def _add_whole(self, whole: StoredRun | ConfigRun) -> None:
        for run in whole.runs:
            commands = {f.model: served(f, run.manifest).shell_line() for f in run.finals()}
            if run.manifest.is_ladder:
                self.ladders.append((run, commands))
            else:
                self.views += map(View, tunings_of_run(whole, run, commands))
                self.quantizations += quantizations_of(run)
                self.model_notes += filter(None, [speed_alone_note(run.manifest.jobs)])


@cache
def environment() -> jinja2.Environment:
    """Return the Jinja environment, with the filters and modules that the templates use."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tuner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": phrases.figure, "change": "{:+.1%}".format}
    templates.filters |= {"bench_cells": bench.cells, "ladder_cells": ladder.cells, "row": row_of}
    templates.filters |= {"unbroken": _unbroken, "flag": _flag}
    templates.globals |= {"bench": bench, "ladder": ladder, "phrases": phrases}
    templates.globals |= {"plots": charts, "version": __version__, "server_of": server_of}
    return templates


def _flag(knob: str, engine: str) -> str:
    return engine_named(engine).KNOBS.flag_of(knob)


def _unbroken(text: str) -> Markup:
    """Return the text as HTML in which no flag or figure is broken across lines."""
    return Markup(phrases.UNBROKEN.sub(r'<span class="whole">\g<0></span>', str(escape(text))))


def render_report(sources: Sequence[Path]) -> str:
    """Return the HTML of one report on some run folders and bare logs."""
    page = _Page()
    for source in dict.fromkeys(sources):
        is_part = source.name in (MANIFEST, JOURNAL, BENCH, "ladder.json")
        if not (folder := source.parent if is_part else source).is_dir():
            page.views += map(View, tunings_of_log(source.name, read_log(source)))
        elif (folder / BENCH).exists():
            if not (bench := read_record(folder / BENCH, Bench)):
                raise BadInput(f"{folder / BENCH} is damaged.", "Restore it, or measure again.")
            page.benches.append(bench)
        else:
            page.add_run(folder.absolute())
    return environment().get_template("page.html").render(vars(page))


def write_report(folder: Path, listener: Listener) -> None:
    """Write report.html into a run folder, with the listener's warnings, and tell it the path."""
    if listener.warnings:
        lines = list(dict.fromkeys([*read_warnings(folder), *listener.warnings]))
        write_record(folder / WARNINGS, Warnings(lines=lines))
    replace_file(folder / REPORT, render_report([folder]))
    listener.say(f"Report: {folder / REPORT}")
