"""tune deploy RUN --unit NAME"""

from argparse import Namespace

from tuner.cli import exits
from tuner.cli.arguments import request_from
from tuner.cli.display import PlainDisplay
from tuner.cli.output import print_json, print_paragraphs
from tuner.errors import BadInput
from tuner.exports.served import Serving
from tuner.workflows.deploy import DeployRequest, deploy
from tuner.workflows.deployment import Change


def run(arguments: Namespace) -> int:
    if not arguments.nightly and (arguments.at or arguments.idle_s or arguments.time_s):
        raise BadInput("--at, --idle and --time are for the nightly job.", "Add --nightly.")
    request = request_from(arguments, DeployRequest, serving=request_from(arguments, Serving))
    change = deploy(request, PlainDisplay())
    return print_change(change, as_json=arguments.json, made=not request.dry_run)


def print_change(change: Change, *, as_json: bool, made: bool = True) -> int:
    """One that was made has been shown already, before it was."""
    if as_json:
        unit = {"unit": change.service.name, "user": change.service.user, "changed": made}
        print_json(
            {**unit, "files": list(map(str, change.files)), "diff": "\n".join(change.differences)}
        )
    else:
        print_paragraphs([change.outcome] if made else [*change.differences, change.outcome])
    return exits.DONE
