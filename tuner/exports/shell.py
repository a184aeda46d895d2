"""FINAL as a line to paste."""

from tuner import system
from tuner.records import Final, Launch


def shell_command(final: Final, launch: Launch) -> str:
    """What was measured, with the user's address and logging flags put back."""
    unset = [name for name in launch.unset_env if name not in final.env]
    return system.shell_line([*final.command, *launch.serving_flags], final.env, unset)
