"""tune nightly STEP RUN, as the nightly job's unit runs it"""

from argparse import Namespace

from tuner.cli import exits
from tuner.cli.output import print_paragraphs
from tuner.services.install import Installation
from tuner.services.systemctl import Service
from tuner.services.timer import NightlyJob
from tuner.store.stored import read_run
from tuner.workflows import nightly
from tuner.workflows.deploy import DeployRequest


def run(arguments: Namespace) -> int:
    stored = read_run(arguments.run)
    job = NightlyJob(Installation.of(Service(arguments.unit, arguments.user), arguments.unit_dir))
    if arguments.step == "pause":
        if reason := nightly.pause(stored, job, arguments.idle_s or DeployRequest.idle_s):
            print_paragraphs([reason])
    elif arguments.step == "retune":
        nightly.retune_if_due(stored, job, arguments.time_s)
    elif summary := nightly.finish(stored, job):
        print_paragraphs([summary.text])
        return exits.OF_VERDICT.get(summary.verdict, exits.DONE)
    return exits.DONE
