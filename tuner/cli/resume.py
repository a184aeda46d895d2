"""tune resume RUN"""

from argparse import Namespace

from tuner.cli.display import progress_display
from tuner.cli.ladder import print_ladder
from tuner.cli.results import print_run
from tuner.workflows.ladder import Climbed
from tuner.workflows.resume import resume


def run(arguments: Namespace) -> int:
    with progress_display() as display:
        result = resume(
            arguments.run,
            display,
            allow_busy=arguments.allow_busy,
            stop_unit=arguments.stop_unit,
            ray=arguments.ray,
        )
    if isinstance(result, Climbed):
        return print_ladder(result, arguments)
    return print_run(result, as_json=arguments.json)
