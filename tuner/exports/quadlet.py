"""FINAL as a drop-in for the user's Quadlet."""

from tuner.errors import BadInput
from tuner.exports.base import Export, Source
from tuner.exports.container import definition_path, replacement
from tuner.launchers.run_line import bind, is_file
from tuner.launches.containers.quadlet import SUFFIX
from tuner.launches.served import provenance
from tuner.launches.unit import DROP_IN, read_unit
from tuner.services.units import arguments, unit_file


def export(source: Source) -> Export:
    unit = source.run.manifest.launch.env_unit or ""
    path = definition_path(source, unit if unit.endswith(SUFFIX) else None, "a Quadlet")
    if path.suffix != SUFFIX:
        raise BadInput(f"{path} is not a Quadlet.", f"Give --drop-in a file that ends in {SUFFIX}.")
    new = replacement(source, path, read_unit(str(path)))
    keys = [("Image", new.image)] if new.image else []
    keys += [("Entrypoint", new.program), ("Exec", arguments(new.arguments))]
    keys += [("Environment", arguments([f"{name}={text}"])) for name, text in new.env.items()]
    keys += [("Mount", arguments([bind(each, is_file(each))])) for each in new.mounts]
    notes = [
        f"Save it as {path}.d/{DROP_IN}, then reload systemd and restart the service.",
        f"It hides later edits to {path.name}'s Exec. The one from tune deploy does not.",
    ]
    return Export(unit_file(provenance(source.final), Container=keys), [*notes, *new.notes])
