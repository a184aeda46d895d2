"""Prints a ladder, in each of its formats."""

from argparse import Namespace

from tuner.cli.output import (
    DONE,
    FAILED,
    print_data,
    print_json,
    print_paragraphs,
    terminal_columns,
)
from tuner.records import Ladder, Status
from tuner.report.ladder import (
    by_model,
    cells,
    ladder_answers,
    ladder_notes,
    ladder_text,
    largest_contexts,
)
from tuner.report.largest import largest_answers
from tuner.report.phrases import wrap
from tuner.report.tables import csv_text, flattened, markdown_table, markdown_text
from tuner.store.stored import StoredRun


def print_ladder(run: StoredRun, arguments: Namespace) -> int:
    """Print a ladder, and return the exit status: a failure only if no rung gave an answer."""
    ladder, answers, form = run.rungs(), largest_answers(run), getattr(arguments, "format", None)
    if arguments.json:
        found = {answer.model: answer.fields() for answer in answers}
        summaries = [
            {"model": model, **largest_contexts(rows, ladder.min_tps), **found.get(model, {})}
            for model, rows in by_model(ladder).items()
        ]
        fields = ladder.model_dump(mode="json")
        print_json({"run": str(run.path.absolute()), **fields, "answers": summaries})
    elif form == "csv":
        _print_csv(ladder)
    elif form == "markdown":
        table = markdown_table([{"model": row.model, **cells(row)} for row in ladder.rows])
        remarks = ["Speeds in tok/s, memory in MiB.", *ladder_notes(ladder), *ladder_answers(run)]
        print_paragraphs([table, *map(markdown_text, remarks)])
    else:
        paragraphs = [*ladder_text(ladder), "\n".join(map(wrap, ladder_answers(run)))]
        for answer in answers:
            if answer.served:
                paragraphs += [answer.served.printed(terminal_columns()), str(answer.next_step)]
        print_paragraphs(paragraphs)
    if run.manifest.request.seeks_largest_ctx:
        return DONE if any(answer.served for answer in answers) else FAILED
    return DONE if any(row.status is Status.OK for row in ladder.rows) else FAILED


def _print_csv(ladder: Ladder) -> None:
    left_out = {"params"} if any(row.worker for row in ladder.rows) else {"params", "worker"}
    rows = [flattened(row.model_dump(exclude=left_out)) for row in ladder.rows]
    print_data(csv_text(rows).encode())
