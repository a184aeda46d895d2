"""tune --model X.gguf"""

from argparse import Namespace
from collections.abc import Callable

from tuner.cli.arguments import request_from
from tuner.cli.display import progress_display
from tuner.cli.plan import print_plan
from tuner.cli.results import print_run
from tuner.progress import Listener
from tuner.workflows.dry_run import DryRun, dry_run
from tuner.workflows.request import Request
from tuner.workflows.tune import tune


def run(
    arguments: Namespace, complete: Callable[[Request, Listener], Request] | None = None
) -> int:
    with progress_display() as display:
        request = request_from(arguments, Request)
        request = complete(request, display) if complete else request
        result = dry_run(request, display) if arguments.dry_run else tune(request, display)
    if isinstance(result, DryRun):
        return print_plan(result, as_json=arguments.json)
    return print_run(result, as_json=arguments.json)
