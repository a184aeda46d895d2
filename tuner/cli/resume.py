"""tune resume RUN"""

from argparse import Namespace

from tuner.cli.display import progress_display
from tuner.cli.results import print_run
from tuner.workflows.resume import resume


def run(arguments: Namespace) -> int:
    with progress_display() as display:
        result = resume(
            arguments.run, display, allow_busy=arguments.allow_busy, stop_unit=arguments.stop_unit
        )
    return print_run(result, as_json=arguments.json)
