"""What FINAL takes over from a launch that exists, and whether it can do so and lose nothing."""

from dataclasses import dataclass, replace

from tuner import system
from tuner.engines.base import Engine
from tuner.errors import BadInput
from tuner.launchers.run_line import Inner, inner_command
from tuner.launches.command import Command
from tuner.launches.flags import Flag, Options, sift, split_flags, words_of_flags
from tuner.launches.served import ServedCommand
from tuner.space.knobs import Knobs

_LIMITS = {"--cpus", "--cpu-quota", "--cpuset-cpus", "--cpuset-mems", "--memory"}


@dataclass(frozen=True)
class Takeover:
    """FINAL in place of an owner's command, which keeps its address, logging, alias and keys."""

    engine: Engine
    name: str
    """The unit or file that has the command, as --baseline would name it."""
    theirs: Command
    final: ServedCommand
    knobs: Knobs
    options: Options

    @property
    def own_flags(self) -> list[Flag]:
        """The owner's flags that stay."""
        accepted, _ = sift(self.theirs.flags, self.options)
        return [flag for flag in accepted if flag.spellings & self.engine.SERVING.unit_owned]

    @property
    def measured(self) -> list[str]:
        """FINAL's command, without its alias if the owner has one."""
        alias, flags = self.engine.SERVING.alias, split_flags(self.final.measured)
        variables = {self.options[flag].variable for flag in alias if flag in self.options}
        if any(flag.name in alias for flag in self.own_flags) or variables & self._variables:
            flags = [flag for flag in flags if flag.name not in alias]
        return words_of_flags(flags)

    @property
    def unset(self) -> list[str]:
        """The variables that would make the server differ from FINAL."""
        names, options = self.engine.SERVING, self.options
        tuned = {knob.env for knob in self.knobs.values()}
        stray = sorted(v for v in self._variables if self.engine.affects_server(v) or v in tuned)
        own = {options[flag].variable for flag in names.unit_owned if flag in options}
        kept = {*self.final.env, *own, names.variables[names.key]}
        return [name for name in dict.fromkeys([*self.final.unset, *stray]) if name not in kept]

    @property
    def inner(self) -> Inner:
        """FINAL's command as the owner's container would see it."""
        assert self.theirs.container
        return inner_command(self.theirs.container, self.measured, self.unset)

    @property
    def notes(self) -> list[str]:
        _, refused = sift(self.theirs.flags, self.options)
        gone = [f.words[0] for f in refused if not self.engine.is_tuned(f.name, self.options)]
        notes = [f"This build does not take {self.name}'s {f}, so it is left out." for f in gone]
        missing = [variable for variable in self.final.withheld if variable not in self.theirs.env]
        lacking = replace(self.final, withheld=missing, container=None, dropped_key=None)
        return notes + lacking.withheld_notes

    def check(self) -> None:
        """Raise BadInput if the result would be exposed, changed, or not what was measured."""
        names, (accepted, refused) = self.engine.SERVING, sift(self.theirs.flags, self.options)
        self._check_is_started_alike()
        guards = {names.key, names.key_file, names.tls_key, names.tls_certificate, names.host}
        if lost := [flag.name for flag in refused if flag.name in guards]:
            raise BadInput(
                f"This build does not take {self.name}'s {lost[0]}, without which it would be "
                "exposed.",
                "Change that flag there.",
            )
        # Keeping another flag would serve what was never measured, and dropping it is a change.
        covered = {*self.final.measured, *self.engine.KNOBS.own_flags(self.knobs)}
        covered |= names.unit_owned
        kept = replace(self.theirs, flags=words_of_flags(accepted))
        flags, _ = sift(self.engine.read_baseline(kept, self.options).flags, self.options)
        if lost := [
            system.shell_line(flag.words)
            for flag in flags
            if covered.isdisjoint(flag.spellings)
            and not self.engine.is_tuned(flag.name, self.options)
        ]:
            raise self._not_measured(f"has {', '.join(lost)}")

    def _check_is_started_alike(self) -> None:
        theirs, ours = self.theirs.container, self.final.container
        if not set(self.theirs.prefix) <= set(self.final.prefix):
            prefix = system.shell_line(self.theirs.prefix)
            raise self._not_measured(f"starts its server through {prefix}")
        # A Compose file does not say which runtime is to run it.
        if ours and not (theirs and (theirs.runtime == ours.runtime or self.theirs.service)):
            raise BadInput(
                f"FINAL runs in {ours.title}, and {self.name} does not use {ours.runtime}.",
                self._remedy,
            )
        if theirs and not ours:
            raise self._not_measured(f"runs its server in {theirs.title}")
        if theirs and ours:
            limits = {name for name, _ in set(theirs.options) - set(ours.options)} & _LIMITS
            is_alike = theirs.cpus == ours.cpus and limits <= {name for name, _ in ours.options}
            if limits and not is_alike:
                raise self._not_measured(f"limits its container with {min(limits)}")

    def _not_measured(self, predicate: str) -> BadInput:
        cause = f"{self.name} {predicate}, and FINAL was measured without that."
        return BadInput(cause, self._remedy)

    @property
    def _remedy(self) -> str:
        stop = ["--stop-unit", self.name] if self.name.endswith(".service") else []
        command = system.shell_line(["tune", "--baseline", self.name, *stop])
        return f"Tune what it runs, with {command}"

    @property
    def _variables(self) -> set[str]:
        """The names of the variables that the launch sets, even if `env -u` then removes one."""
        return {*self.theirs.env, *(self.theirs.contents.env if self.theirs.contents else ())}
