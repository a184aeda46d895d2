"""FINAL as a new systemd unit, or as a drop-in for one that exists."""

from tuner.accounts import owner_of
from tuner.errors import BadInput
from tuner.exports.base import Export, Source
from tuner.services.install import Installation
from tuner.services.overlay import overlay_for
from tuner.services.systemctl import existing_service
from tuner.services.units import drop_in, service_unit


def export(source: Source) -> Export:
    request, run, (job, final) = source.request, source.run, source.chosen
    if not request.drop_in:
        run_as = None if request.user else request.run_as or owner_of(run.path).name
        return Export(service_unit(final, source.launch, run_as=run_as), source.launch_notes())
    service = existing_service(request.drop_in, user=request.user)
    installation = Installation.of(run, service, None)
    overlay = overlay_for(installation, run, job, final, request.serving)
    if overlay.secrets:
        raise BadInput(
            f"{service.name}'s command spells out a key or a variable that may be secret, "
            "and a drop-in would show it to every user.",
            "Use tune deploy, or move the value to a variable of its own in an EnvironmentFile.",
        )
    notes = [
        f"Save it as {installation.drop_in}.",
        f"It hides later edits to {service.name}'s ExecStart. The one from tune deploy does not.",
    ]
    text = drop_in(overlay.launch, overlay.unit.prefixes)
    return Export(text, [*notes, *overlay.notes, *source.cautions()])
