"""FINAL as an override for the user's Compose file."""

import math
from pathlib import Path

import yaml

from tuner import system
from tuner.errors import BadInput
from tuner.exports.base import Export, Source
from tuner.exports.container import definition_path, replacement
from tuner.launchers.run_line import is_file
from tuner.launches.command import parse_command
from tuner.launches.served import commented, provenance


def export(source: Source) -> Export:
    launch = source.run.manifest.launch
    path = definition_path(source, launch.env_file if launch.service else None, "a Compose file")
    only = [launch.service] if launch.service else []
    theirs = parse_command(system.shell_line([str(path)]), serving=source.engine.SERVING, only=only)
    if not theirs.service:
        raise BadInput(f"{path} is not a Compose file.", "Give --drop-in one.")
    new = replacement(source, path, theirs)
    service = {
        "image": new.image,
        "entrypoint": [new.program],
        "command": new.arguments,
        "environment": new.env,
        "volumes": [
            {
                "type": "bind",
                "source": each.source,
                "target": each.target,
                "read_only": is_file(each),
            }
            for each in new.mounts
        ],
    }
    stated = {"services": {theirs.service: {key: value for key, value in service.items() if value}}}
    text = yaml.safe_dump(stated, sort_keys=False, default_flow_style=None, width=math.inf)
    content = commented(provenance(source.final)) + text.replace("$", "$$")
    return Export(content, [_how_to_use(theirs.scripts, source.request.output), *new.notes])


def _how_to_use(read: list[Path], output: Path | None) -> str:
    """Return the command that starts the project with the override, given the files it has now."""
    files = [path for path in read if path.suffix in (".yaml", ".yml")]
    files = list(dict.fromkeys([*files, output.absolute() if output else Path("THIS_FILE")]))
    words = [word for path in files for word in ("-f", str(path))]
    return f"Start it with: {system.shell_line(['docker', 'compose', *words, 'up', '-d'])}"
