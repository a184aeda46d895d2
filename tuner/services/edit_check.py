"""The check that makes tune's drop-in step aside when the owner edits the command under it.

A drop-in that replaces ExecStart would hide such an edit, and keep a revoked key working. So a
shell script runs before each start. It does not need tune, which may be broken or gone. It has a
unit of its own, because a privileged step of the service would get the service's variables, such
as an LD_LIBRARY_PATH that the service's user can write to.
"""

import os
import shlex
from collections.abc import Collection, Sequence

from tuner.errors import TuneError
from tuner.launcher import capture
from tuner.launches.unit import DROP_IN
from tuner.services.install import File, Files, Installation, is_ours
from tuner.services.units import MARK, command_line, literal, unit_file

_TIMEOUT_S = 60
_EDITED = 10
"""The script's exit status if it is only asked, and finds an edit."""

_DIGEST = r"""uncommented() {{ sed -E '/^\s*([#;]|$)/d'; }}
digest() {{
    unit=$({cat} 2>&1) || {{ echo "$unit" >&2; return 1; }}
    {{
        printf '%s\n' "$unit" | sed '\|^# /.*/{drop_in}$|,\|^# /|d' | uncommented |
            sed -En ':a; /\\$/ {{ N; ba; }}; /^\s*(ExecStart|\w*Environment\w*)\s*=/p'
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
            ("StartLimitIntervalSec", "0"),  # It runs as often as a crashing service restarts.
        ],
        Service=[
            ("Type", "oneshot"),
            ("ExecStart", command_line(["/bin/sh", str(installation.check_script)])),
        ],
    )
    return {installation.check_script: File(script, 0o600), installation.check_unit: File(unit)}


def was_edited(installation: Installation) -> bool:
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
