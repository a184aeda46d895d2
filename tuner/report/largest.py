"""The answer of --ctx max: the largest context, and what the next step up would cost."""

from dataclasses import dataclass

from tuner import system
from tuner.engines import served
from tuner.launches.served import ServedCommand
from tuner.records import Rung, Status
from tuner.report.conclusion import NextStep
from tuner.report.phrases import in_flags
from tuner.store.stored import StoredRun
from tuner.units import format_count, format_mib


@dataclass(frozen=True)
class LargestContext:
    """One model's answer, with the rung above it."""

    model: str
    min_tps: float | None
    rung: Rung | None
    above: Rung | None
    served: ServedCommand | None
    next_step: NextStep

    def fields(self) -> dict[str, object]:
        """Return what --json adds to the model's answer."""
        return {
            "largest_ctx": self.rung and self.rung.ctx,
            "step_up": self.above and self.above.model_dump(mode="json"),
            "command": self.served and self.served.argv,
        }

    def __str__(self) -> str:
        does = f"keeps {self.min_tps:g} tok/s" if self.min_tps else "stays on the GPU"
        if not (rung := self.rung):
            other = "a lower --min-tps" if self.min_tps else "--min-tps X, which allows offloading"
            remedy = f"Try a smaller quantization, or {other}."
            if self.above and self.above.has_unforeseen_failure:
                remedy = "See that trial's log, in the run's folder."
            return f"{self.model}: No context {does}. Even {self._cost()} {remedy}"
        answer = (
            f"{self.model}: The largest context that {does} is {format_count(rung.ctx)}, with a "
            f"KV cache of {rung.kv}. When full, it decodes at {rung.decode_tps:.1f} tok/s."
        )
        if not self.above:
            return f"{answer} That is all that the model was trained for."
        return f"{answer} One step up, {self._cost()}"

    def _cost(self) -> str:
        above = self.above
        assert above
        size = f"at {format_count(above.ctx)}"
        if above.status is not Status.OK or not above.decode_tps:
            return f"{size}, it fails: {str(above.cause).rstrip('.')}."
        speed = f"it decodes at {above.decode_tps:.1f} tok/s"
        if self.rung and self.rung.decode_tps:
            speed += f" ({above.decode_tps / self.rung.decode_tps - 1:+.0%})"
        if not above.offloaded_mib:
            return f"{size}, {speed}."
        offload = f" ({in_flags(above.offload)})" if above.offload else ""
        return f"{size}, {format_mib(above.offloaded_mib)} stays in RAM{offload} and {speed}."


def largest_answers(run: StoredRun) -> list[LargestContext]:
    """Return the answer for each model whose search has ended."""
    ladder, answers = run.rungs(), []
    for model in ladder.settled:
        rung, above = ladder.largest(model)
        final = run.final(run.job_named(model, rung.ctx)) if rung else None
        export = ["tune", "export", str(run.path), "--format", "shell"]
        export += ["--model", model] if len(ladder.settled) > 1 else []
        size = format_count(rung.ctx) if rung else "N"
        replaced = "--ctx max and --min-tps" if ladder.min_tps else "--ctx max"
        purpose = f"To tune at this size, put --ctx {size} in place of {replaced}. To keep it as is"
        answers.append(
            LargestContext(
                model=model,
                min_tps=ladder.min_tps,
                rung=rung,
                above=above,
                served=served(final, run.manifest) if final else None,
                next_step=NextStep(purpose, system.shell_line(export)),
            )
        )
    return answers
