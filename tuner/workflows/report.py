"""A page of runs and logs."""

from collections.abc import Sequence
from pathlib import Path

from tuner.errors import BadInput
from tuner.exports.served import served
from tuner.progress import Listener
from tuner.records import Bench
from tuner.report.page import page
from tuner.report.subjects import Subjects, tunings_of_log, tunings_of_run
from tuner.store.files import read_record, replace_file
from tuner.store.logs import read_log
from tuner.store.stored import BENCH, JOURNAL, MANIFEST, read_run

REPORT = "report.html"


def report(sources: Sequence[Path]) -> str:
    subjects = Subjects()
    for source in dict.fromkeys(sources):
        folder = (
            source.parent if source.name in (MANIFEST, JOURNAL, BENCH, "ladder.json") else source
        )
        if not folder.is_dir():
            subjects.tunings += tunings_of_log(source.name, read_log(source))
        elif (folder / BENCH).exists():
            if not (bench := read_record(folder / BENCH, Bench)):
                raise BadInput(f"{folder / BENCH} is damaged.", "Restore it, or measure again.")
            subjects.benches.append(bench)
        else:
            run = read_run(folder)
            commands = {f.model: served(f, run.manifest.launch).shell_line() for f in run.finals()}
            if run.manifest.is_ladder:
                subjects.ladders.append((run, commands))
            else:
                subjects.tunings += tunings_of_run(run, commands)
    return page(subjects)


def leave_report(folder: Path, listener: Listener) -> None:
    replace_file(folder / REPORT, report([folder]))
    listener.say(f"Report: {folder / REPORT}")
