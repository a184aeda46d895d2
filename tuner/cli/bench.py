"""tune bench --url URL"""

from argparse import Namespace

from tuner.cli import exits
from tuner.cli.arguments import request_from
from tuner.cli.display import PlainDisplay
from tuner.cli.output import complain, print_data, print_json, print_paragraphs
from tuner.errors import TuneError
from tuner.exports.sheets import csv_text, markdown_table, markdown_text
from tuner.report.bench import bench_notes, bench_text, bench_title, cells, flat_row
from tuner.workflows.bench import BenchRequest, bench


def run(arguments: Namespace) -> int:
    benched = bench(request_from(arguments, BenchRequest), PlainDisplay())
    result, flat = benched.bench, [flat_row(row) for row in benched.bench.rows]
    if arguments.json:
        print_json(
            {"run": str(benched.path.absolute()), **result.model_dump(mode="json"), "rows": flat}
        )
    elif result.rows and arguments.format == "csv":
        print_data(csv_text(flat).encode())
    elif result.rows and arguments.format == "markdown":
        remarks = map(markdown_text, [bench_title(result), *bench_notes(result)])
        print_paragraphs([markdown_table([cells(row) for row in result.rows]), *remarks])
    elif result.rows:
        print_paragraphs(bench_text(result))
    for failure in result.failures:
        complain(TuneError(f"{failure.test}: {failure.cause}", failure.remedy), as_json=False)
    if benched.interrupted:
        complain(TuneError("Interrupted.", "The finished rows are kept."), as_json=False)
        return exits.INTERRUPTED
    return exits.FAILED if result.failures else exits.DONE
