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
    if isinstance(whole, BuildsRun) and not whole.manifest.compared:
        return TuneResult(
            whole, {path.name: TuneError("The builds have not been compared.", remedy)}
        )
    unfinished = (job.name for run in whole.runs for job in run.unfinished_jobs())
    return TuneResult(
        whole, {name: TuneError(f"{name} has no FINAL.", remedy) for name in unfinished}
    )
