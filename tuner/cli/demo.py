"""tune demo"""

from argparse import Namespace

from tuner.cli import tune
from tuner.workflows.demo import demo_request


def run(arguments: Namespace) -> int:
    return tune.run(arguments, complete=demo_request)
