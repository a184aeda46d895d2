"""tune rollback RUN"""

from argparse import Namespace

from tuner.cli.deploy import print_change
from tuner.cli.display import PlainDisplay
from tuner.workflows.rollback import rollback


def run(arguments: Namespace) -> int:
    return print_change(rollback(arguments.run, PlainDisplay()), as_json=arguments.json)
