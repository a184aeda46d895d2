"""What a comparison of builds found."""

from dataclasses import dataclass

from tuner import system
from tuner.records import ComparedBuild, Objective
from tuner.report.conclusion import NextStep
from tuner.report.phrases import change_lines, gains_text, wrap
from tuner.report.tables import side_by_side
from tuner.store.builds_run import BuildsRun


@dataclass(frozen=True)
class BuildsComparison:
    """The builds' FINALs in trials that took turns. Each is set against the first."""

    run: BuildsRun

    @property
    def builds(self) -> list[ComparedBuild]:
        return self.run.manifest.compared

    @property
    def objective(self) -> Objective:
        return self.run.runs[0].manifest.request.objective

    @property
    def fastest(self) -> ComparedBuild | None:
        """The fastest of those that beat the first build, or that one if it beat them all."""
        gains = [(build.gain, build) for build in self.builds if build.gain]
        if ahead := [(gain.ratio, build) for gain, build in gains if gain.low > 1]:
            return max(ahead, key=lambda pair: pair[0])[1]
        return self.builds[0] if all(gain.high < 1 for gain, _ in gains) else None

    @property
    def top_score(self) -> float:
        return max(build.result.score(self.objective) for build in self.builds)

    @property
    def headline(self) -> str:
        return f"{self.fastest.folder} is faster" if self.fastest else "No build is clearly faster"

    def verdict_on(self, build: ComparedBuild) -> str:
        gains = gains_text(self.objective, build.gain, build.decode_gain, build.prefill_gain)
        return f"{build.folder} against {self.builds[0].folder}: {gains}"

    @property
    def next_step(self) -> NextStep:
        folder = (self.fastest or self.builds[0]).folder
        export = ["tune", "export", str(self.run.path / folder), "--format", "shell"]
        return NextStep(f"To keep the FINAL of {folder} as a script", system.shell_line(export))

    def paragraphs(self) -> list[str]:
        table = side_by_side({build.folder: build.result for build in self.builds}, self.objective)
        paragraphs = [
            "\n".join(wrap(server_of(build), rest="  ") for build in self.builds),
            f"Their FINALs, in fresh trials that took turns:\n{table}",
            f"{self.headline}.",
        ]
        for build in self.builds[1:]:
            flags = ["The flags that differ:", *change_lines(build.changes)]
            differences = flags if build.changes else ["Their flags are the same."]
            paragraphs.append("\n".join([wrap(self.verdict_on(build)), *differences]))
        return [*paragraphs, str(self.next_step)]


def server_of(build: ComparedBuild) -> str:
    return f"{build.folder}: version {build.server_version}, {build.server}"
