"""The options of the commands that put a run into service and keep it there."""

from tuner.cli.parsers.common import (
    Add,
    Parser,
    add_booting_options,
    add_json_option,
    checked,
    count,
    path,
    run_parser,
)
from tuner.units import parse_duration_s

_FORMATS = ("systemd", "shell", "json", "preset", "llama-swap", "csv", "optuna")
_VERDICTS = """Verdicts: unchanged, kept, improved or repaired (exit status 0); regressed (3);
failed (1), which leaves the last good result as it was."""


# fmt: off
def export_parser() -> Parser:
    parser = run_parser("export", "RUN --format F [options]",
                        "Write FINAL for another program to start, or the trials for one to read.")
    add = parser.add_argument
    add("--format", required=True, metavar="F", type=str.lower, choices=_FORMATS,
        help=", ".join(_FORMATS))
    add("--output", metavar="FILE", type=path, help="default: standard output")
    add("--drop-in", metavar="NAME", help="systemd: a drop-in for this existing unit")
    _add_serving_options(add)
    return parser


def retune_parser() -> Parser:
    parser = run_parser("retune", "RUN [options]",
                        "If anything has changed, find the settings that are best now.", _VERDICTS)
    add = parser.add_argument
    add("--server", metavar="PATH", help="move to this llama-server (default: the run's)")
    add("--force", action="store_true", help="retune even if nothing has changed")
    add("--time", dest="time_s", metavar="20m", type=checked(parse_duration_s),
        help="the most time to spend (default: the run's --time)")
    add("--new-reference", action="store_true",
        help="accept output that differs from the last good build's")
    add_booting_options(add)
    return parser


def deploy_parser() -> Parser:
    parser = run_parser("deploy", "RUN --unit NAME [options]",
                        "Install FINAL as a unit, or as a drop-in if the unit exists; restart it.\n"
                        "If it then gives no completion, what was there is restored.")
    add = parser.add_argument
    _add_unit_options(add)
    add("--dry-run", action="store_true", help="show the change, and make none")
    _add_serving_options(add)
    add = parser.add_argument_group("nightly").add_argument
    add("--nightly", action="store_true", help="also install a timer that retunes and deploys")
    add("--at", metavar="TIME", help="when, as systemd's OnCalendar (default: 03:00)")
    _add_job_options(add)
    return parser


def rollback_parser() -> Parser:
    parser = run_parser("rollback", "RUN", "Put back what the last deploy of this run replaced.")
    add_json_option(parser.add_argument)
    return parser


def nightly_parser() -> Parser:
    parser = Parser("tune nightly", "tune nightly STEP RUN --unit NAME [options]",
                    "One step of the job that tune deploy --nightly installs. Its unit runs these.")
    add = parser.add_argument
    add("step", choices=["pause", "retune", "finish"])
    add("run", metavar="RUN", type=path)
    add("--user", action="store_true")
    _add_unit_options(add)
    _add_job_options(add)
    return parser


def _add_unit_options(add: Add) -> None:
    add("--unit", required=True, metavar="NAME", help="the service")
    add("--unit-dir", metavar="DIR", type=path,
        help="where to write (default: /etc/systemd/system, or ~/.config/systemd/user)")


def _add_job_options(add: Add) -> None:
    add("--idle", dest="idle_s", metavar="1m", type=checked(parse_duration_s),
        help="how long the service must be quiet first; the job waits 30 times that")
    add("--time", dest="time_s", metavar="20m", type=checked(parse_duration_s),
        help="the most time to tune (default: twice the first tune's, and at least 10m)")


def _add_serving_options(add: Add) -> None:
    add("--model", metavar="NAME", help="which one, if the run has several")
    add("--ctx", metavar="N", type=count(1), help="which rung, if the run is a ladder")
    add("--host", help="the address to listen on (default: loopback)")
    add("--port", type=count(1, 65535), help="the port (default for a unit: 8080)")
    add("--api-key-file", metavar="FILE", type=path, help="require a key from this file")
    add("--user", action="store_true", help="systemd: a unit of your own user's manager")
    add("--run-as", metavar="USER", help="systemd: a system unit's user (default: the run's owner)")
    add_json_option(add)
# fmt: on
