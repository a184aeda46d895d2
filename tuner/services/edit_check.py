"""The check that makes tune's drop-in step aside when the owner edits the command under it.

A drop-in that replaces ExecStart would hide such an edit, and keep a revoked key working. So a
shell script runs before each start. It does not need tune, which may be broken or gone. It has a
unit of its own, because a privileged step of the service would get the service's variables, such
as an LD_LIBRARY_PATH that the service's user can write to.
"""

import os
import shlex
from collections.abc import Collection, Sequence

from tuner import system
from tuner.errors import TuneError
from tuner.launchers.process import capture
from tuner.launches.address import access_settings
from tuner.launches.unit import DROP_IN
from tuner.records import Deployment
from tuner.services.install import File, Files, Installation, is_ours
from tuner.services.overlay import tuned_part
from tuner.services.units import MARK, command_line, literal, unit_file
from tuner.store.config_run import ConfigRun
from tuner.store.files import read_record
from tuner.store.stored import StoredRun

_TIMEOUT_S = 60
_EDITED = 10
"""The script's exit status if it is only asked, and finds an edit."""

_DIGEST = r"""uncommented() {{ sed -E '/^\s*([#;]|$)/d'; }}
digest() {{
    unit=$({cat} 2>&1) || {{ echo "$unit" >&2; return 1; }}
    {{
        printf '%s\n' "$unit" | sed '\|^# /.*/{drop_in}$|,\|^# /|d' | uncommented |
            sed -En -e ':a; /\\\s*$/ {{ N; ba; }}' \
                -e '/^\s*(ExecStart|WorkingDirectory|\w*Environment\w*)\s*=/p'
        IFS=; for pattern in {files}; do cat $pattern | uncommented; echo; done
    }} 2>/dev/null | grep -Ev '^\s*(Environment="?)?({passed})=\S*\s*$' | sha256sum
}}
"""

_SCRIPT = """{mark}
# This runs before each start of {name}. If its command or variables have been edited
# since tune deploy, it sets tune's drop-in aside, so that the service runs as it is written.

{digest_function}
set -e
now=$(digest)
test "$now" = {digest} && exit 0
test "$1" = --ask && exit {edited}

mv {drop_in} {set_aside}
rm -f {stale}
{reload}
echo {said}
"""


def check_files(
    installation: Installation, env_files: Sequence[str], passed_on: Collection[str]
) -> Files:
    """Return the check's script and unit, for the owner's command as it is now.

    `passed_on` names the variables that reach the server through the drop-in, and so may change.
    The script is private, since its digest would confirm a guess at a key.
    """
    service = installation.service
    function = _DIGEST.format(
        cat=shlex.join(service.argv("cat", service.name)),
        drop_in=DROP_IN,
        files=shlex.join(env_files),
        passed="|".join(sorted(passed_on)),
    )
    _, digest = _run(installation, ["-c", f"{function}digest"])
    script = _SCRIPT.format(
        mark=MARK,
        edited=_EDITED,
        name=service.name,
        digest_function=function,
        digest=shlex.quote(digest.strip()),
        drop_in=shlex.quote(str(installation.drop_in)),
        set_aside=shlex.quote(str(installation.set_aside)),
        stale=shlex.join(map(str, (installation.previous, installation.secrets))),
        reload=shlex.join(service.argv("daemon-reload")),
        said=shlex.quote(f"{service.name} was edited, so it runs without tune's flags."),
    )
    unit = unit_file(
        "tune rollback removes it.",
        Unit=[
            ("Description", f"Check {literal(service.name)} for edits under tune's drop-in"),
            *(("After", name) for name in (_writers_of_files(installation) if env_files else [])),
            ("StartLimitIntervalSec", "0"),  # It runs as often as a crashing service restarts.
        ],
        Service=[
            ("Type", "oneshot"),
            ("ExecStart", command_line(["/bin/sh", str(installation.check_script)])),
        ],
    )
    return {installation.check_script: File(script, 0o600), installation.check_unit: File(unit)}


def _writers_of_files(installation: Installation) -> list[str]:
    """Return the units that the service starts after. One may mount or write its variables."""
    own = ("-tune-check", "-pause")
    return [
        name
        for name in installation.service.starts_after()
        if name.endswith((".service", ".mount", ".target")) and not any(o in name for o in own)
    ]


def is_outdated(installation: Installation) -> bool:
    """Return True if the drop-in may not give what the owner's unit now asks for.

    An older tune wrote no check, and made the drop-in private if it had copied a secret into it.
    """
    if not is_ours(installation.drop_in) or installation.check_script.exists():
        return _was_edited(installation)
    units = (installation.without_our_drop_in(), installation.in_effect())
    theirs, ours = (access_settings(unit.command, installation.engine.SERVING) for unit in units)
    return (
        installation.drop_in.stat().st_mode & 0o777 == 0o600 or not theirs.items() <= ours.items()
    )


def keeps_its_command(run: StoredRun | ConfigRun, installation: Installation) -> bool:
    """Return False if the owner has edited what FINAL replaces, such as the model or a flag."""
    record = read_record(run.deployment, Deployment)
    if not (record and record.replaces and record.unit == installation.service.name):
        return True
    return record.replaces == replaced_command(run, installation)


def check_owner_kept_the_command(run: StoredRun | ConfigRun, installation: Installation) -> None:
    """Raise TuneError if deploying FINAL would undo an edit of the owner's."""
    if not keeps_its_command(run, installation):
        service = installation.service
        restart = system.shell_line(service.argv("restart", service.name))
        raise TuneError(
            f"{service.name}'s server, model, flags or variables have been edited since FINAL was "
            "deployed. From its next start it runs as it is written, without FINAL.",
            f"To tune that, run {restart}, then tune --baseline {service.name} --stop-unit "
            f"{service.name}, and deploy the new run with --nightly. "
            "To go back to FINAL, undo the edit.",
        )


def replaced_command(run: StoredRun | ConfigRun, installation: Installation) -> str | None:
    """Return a hash of what a drop-in replaces. A config is edited in place, and has none."""
    if isinstance(run, ConfigRun):
        return None
    return tuned_part(installation.engine, installation.without_our_drop_in())


def _was_edited(installation: Installation) -> bool:
    """Return True if the drop-in has stepped aside, or will at the service's next start."""
    if not (is_ours(installation.drop_in) and os.access(installation.check_script, os.R_OK)):
        return installation.set_aside.exists()
    return _run(installation, [str(installation.check_script), "--ask"])[0] == _EDITED


def _run(installation: Installation, words: Sequence[str]) -> tuple[int, str]:
    exit_code, output = capture(["/bin/sh", *words], os.environ, _TIMEOUT_S)
    if exit_code not in (0, _EDITED):
        raise TuneError(
            f"{installation.service.name} cannot be checked for edits: {output.strip()}",
            "The check needs systemctl, GNU sed, grep and coreutils. Run it as the unit's owner.",
        )
    return exit_code, output
