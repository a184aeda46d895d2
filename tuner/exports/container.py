"""What a Compose override and a Quadlet drop-in share: FINAL in the user's own container."""

from dataclasses import dataclass
from pathlib import Path

from tuner.errors import BadInput
from tuner.exports.base import Source
from tuner.launches.command import Command
from tuner.launches.flags import words_of_flags
from tuner.launches.served import Serving
from tuner.records import Mount
from tuner.services.takeover import Takeover


@dataclass(frozen=True)
class Replacement:
    """The parts of a container's definition that FINAL replaces or adds."""

    image: str | None
    """None if the definition already has FINAL's."""
    program: str
    arguments: list[str]
    env: dict[str, str]
    mounts: list[Mount]
    notes: list[str]


def definition_path(source: Source, tuned: str | None, kind: str) -> Path:
    """Return the file that --drop-in names, or else the one that was the baseline."""
    if not source.launch.container:
        raise BadInput(
            f"FINAL does not run in a container, so it cannot go into {kind}.",
            "Tune with that file as --baseline, or use --format systemd or shell.",
        )
    if source.request.serving != Serving():
        raise BadInput(
            "The container keeps its own address and keys.",
            "Leave out --host, --port and --api-key-file.",
        )
    if not (name := source.request.drop_in or tuned):
        raise BadInput(
            f"The baseline was not {kind}.",
            "Name one with --drop-in FILE, or get a run line with --format shell.",
        )
    return Path(name).expanduser().absolute()


def replacement(source: Source, path: Path, theirs: Command) -> Replacement:
    engine, final = source.engine, source.launch
    knobs = source.run.knobs(source.chosen[0], engine.KNOBS)
    takeover = Takeover(engine, str(path), theirs, final, knobs, source.build.options)
    takeover.check()
    assert final.container
    assert theirs.contents
    names, inner = engine.SERVING, takeover.inner
    if keys := [flag.name for flag in takeover.own_flags if flag.spellings & names.secrets]:
        variable = names.variables[names.key]
        place = f"a variable there, such as {variable}" if variable else f"a {names.key_file}"
        raise BadInput(
            f"{path} gives {keys[0]} on the command line, which this export replaces. "
            "tune copies no secret, and the server would be left without it.",
            f"Move it to {place}, and export again.",
        )
    notes = [*takeover.notes, *source.cautions()]
    if theirs.contents.has_shell:
        notes.append(f"It replaces the shell command in {path}, with any other steps in that.")
    return Replacement(
        image=None
        if final.container.image == theirs.contents.line.image
        else final.container.image,
        program=inner.argv[0],
        arguments=[*inner.argv[1:], *words_of_flags(takeover.own_flags)],
        env=dict(final.env),
        mounts=inner.mounts,
        notes=notes,
    )
