"""tune ladder"""

from argparse import Namespace

from tuner.cli import exits
from tuner.cli.arguments import request_from
from tuner.cli.display import progress_display
from tuner.cli.output import print_data, print_json, print_paragraphs
from tuner.exports.sheets import csv_text, markdown_table, markdown_text
from tuner.records import Status
from tuner.report.ladder import (
    by_model,
    cells,
    ladder_answers,
    ladder_notes,
    ladder_text,
    largest_contexts,
)
from tuner.workflows.ladder import Climbed, ladder
from tuner.workflows.request import Request


def run(arguments: Namespace) -> int:
    with progress_display() as display:
        climbed = ladder(request_from(arguments, Request), display)
    return print_ladder(climbed, arguments)


def print_ladder(climbed: Climbed, arguments: Namespace) -> int:
    """Returns the exit status. A rung that fails is a finding, unless every one does."""
    result = climbed.ladder
    if arguments.json:
        answers = [
            {"model": model, **largest_contexts(rows, result.min_tps)}
            for model, rows in by_model(result).items()
        ]
        print_json(
            {
                "run": str(climbed.path.absolute()),
                **result.model_dump(mode="json"),
                "answers": answers,
            }
        )
    elif arguments.format == "csv":
        left_out = {"params"} if any(row.worker for row in result.rows) else {"params", "worker"}
        print_data(csv_text([row.model_dump(exclude=left_out) for row in result.rows]).encode())
    elif arguments.format == "markdown":
        table = markdown_table([{"model": row.model, **cells(row)} for row in result.rows])
        remarks = [
            "Speeds in tok/s, memory in MiB.",
            *ladder_notes(result),
            *ladder_answers(result),
        ]
        print_paragraphs([table, *map(markdown_text, remarks)])
    else:
        print_paragraphs(ladder_text(result))
    return exits.DONE if any(row.status is Status.OK for row in result.rows) else exits.FAILED
