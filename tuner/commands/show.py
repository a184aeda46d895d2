"""tune show: a run's result, read back from its folder."""

from pathlib import Path

from tuner.commands.ladder import LadderResult
from tuner.commands.tune import TuneResult
from tuner.errors import TuneError
from tuner.store.builds_run import BuildsRun
from tuner.store.folder import command_line_for
from tuner.store.index import read_whole


def show(path: Path) -> TuneResult | LadderResult:
    whole = read_whole(path)
    if (first := whole.runs[0]).manifest.is_ladder:
        return LadderResult(first)
    remedy = f"Unless it is still being tuned, carry on with {command_line_for('resume', path)}"
    causes = {
        job.name: f"{job.name} has no FINAL." for r in whole.runs for job in r.unfinished_jobs()
    }
    if isinstance(whole, BuildsRun):
        unfinished = (run.path.name for run in whole.runs if run.unfinished_jobs())
        causes = {name: f"{name} has no FINAL." for name in unfinished}
        if whole.awaits_comparison:
            causes[path.name] = "The builds have not been compared."
    return TuneResult(whole, {name: TuneError(cause, remedy) for name, cause in causes.items()})
