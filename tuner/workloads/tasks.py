"""What a trial does with its server once the server is ready: one class for each kind of task."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from pydantic import ConfigDict

from tuner.records import (
    Blame,
    Drift,
    Fluency,
    Measurements,
    Objective,
    Phase,
    Probe,
    RunSettings,
    Stage,
    Status,
)
from tuner.space.knobs import Traits
from tuner.workloads import quality
from tuner.workloads.agents import SavedPrefixes
from tuner.workloads.endpoint import TrialAborted
from tuner.workloads.workload import Workload


class PartialMeasurements(Measurements):
    """A trial's measurements, filled in as it goes, so that a failure keeps the earlier ones."""

    model_config = ConfigDict(frozen=False)


@dataclass(frozen=True)
class TaskContext:
    """A server that is ready, and what a task needs to know about its trial."""

    workload: Workload
    settings: RunSettings
    phase: Phase
    traits: Traits
    default_batch_tokens: int
    on_gpu: bool
    findings: PartialMeasurements
    has_prefix: bool = False
    """Whether the timed requests are turns on a cached prefix."""
    saved_prefixes: SavedPrefixes | None = None

    def warm_up(self) -> None:
        if self.on_gpu:
            self.workload.warm_up_batch(self.traits.batch_tokens)
        self.workload.warm_up()

    def check_image(self, reference: Fluency | None) -> None:
        """Look for garbage in an answer about an image, if the model takes images."""
        if self.workload.abilities.sees:
            self.workload.check_image(reference, on_gpu=self.on_gpu)
            self.findings.image_checked = True

    def show_image(self, stage: Stage) -> None:
        """Check that the server survives an image, if the model takes images."""
        if self.workload.abilities.sees:
            self.workload.show_image(stage, on_gpu=self.on_gpu)


@dataclass(frozen=True)
class Timing:
    """Measure prefill and decode speed."""

    best_tps_so_far: float | None = None
    """The decode speed to beat. Sampling can end once the trial is clearly above or below it."""
    best_drafts: bool = True
    """Whether the rival drafts. If not, a trial whose every answer loops cannot be compared."""

    def run(self, session: TaskContext) -> None:
        settings, traits, findings = session.settings, session.traits, session.findings
        session.warm_up()
        if session.has_prefix:
            self._take_turns(session)
        else:
            self._take_samples(session)
        if not self.best_drafts and all(sample.looped for sample in findings.samples):
            findings.samples.clear()
            cause = "every answer loops, which would flatter drafting"
            raise TrialAborted(Status.BAD_OUTPUT, cause, blame=Blame.CONFIGURATION)
        if traits.must_draft and not any(sample.drafted for sample in findings.samples):
            cause = "the server drafted nothing"
            raise TrialAborted(Status.UNSUPPORTED, cause, refused=traits.must_draft)
        if settings.objective is Objective.THROUGHPUT and settings.parallel > 1:
            findings.throughput_tps = session.workload.throughput_tps(settings)
        # An image may need a batch to itself. The search must not keep a batch too small for it.
        if session.phase is Phase.SEARCH and traits.batch_tokens < session.default_batch_tokens:
            session.show_image(Stage.CHECK)

    def _take_samples(self, session: TaskContext) -> None:
        workload, taken = session.workload, session.findings.samples
        varied = session.traits.speed_depends_on_text
        for sample in (
            workload.varied_samples() if varied else workload.samples(self.best_tps_so_far)
        ):
            taken.append(sample)
            _enforce_ttft(taken[0].ttft_s, session.settings)

    def _take_turns(self, session: TaskContext) -> None:
        agents = session.workload.agents(session.settings.parallel, session.saved_prefixes)
        longest_waits_s = []
        for turns in agents.turns(by_kind=session.traits.speed_depends_on_text):
            session.findings.samples += turns
            longest_waits_s.append(max(turn.ttft_s for turn in turns))
        _enforce_ttft(median(longest_waits_s), session.settings)


def _enforce_ttft(ttft_s: float, settings: RunSettings) -> None:
    if (limit_s := settings.max_ttft_s) and ttft_s > limit_s:
        cause = f"first token after {ttft_s:.2f} s, over --max-ttft {limit_s:g}"
        raise TrialAborted(Status.OVER_LIMIT, cause)


@dataclass(frozen=True)
class OutputLimit:
    """A reference output, and how far from it a trial's output may be."""

    reference: Probe | None = None
    max_kl: float | None = None
    """The largest divergence allowed. If None, the divergence is only reported."""

    def measure(self, workload: Workload) -> float | None:
        """Return the server's divergence from the reference, or None without a reference."""
        return workload.divergence_from(self.reference) if self.reference else None

    def enforce(self, kl: float | None, source: Drift, traits: Traits) -> None:
        """End the trial if `kl` is over the limit."""
        if kl is not None and self.max_kl is not None and kl > self.max_kl:
            cause = (
                f"its output is a KL divergence of {kl:.4f} from {source}, "
                f"over the limit of {self.max_kl:.3g}"
            )
            if self.reference and self.reference.pooled:
                other = "the reference" if source is Drift.REFERENCE else source
                cause = (
                    f"its output has a similarity of {1 - kl:.4f} to {other}'s, "
                    f"under the limit of {1 - self.max_kl:.4g}"
                )
            raise TrialAborted(
                Status.BAD_OUTPUT, cause, drifted_from=source, refused=traits.blamed_for_drift
            )


@dataclass(frozen=True)
class Reference:
    """Record the output that other configurations are compared with."""

    tokens: int
    last_build: OutputLimit
    timing: Timing | None = None
    """A timing to run first, so that one trial does both."""

    def run(self, session: TaskContext) -> None:
        workload, findings = session.workload, session.findings
        if self.timing:
            self.timing.run(session)
        findings.probe = workload.reference_probe(self.tokens, self.last_build.reference)
        findings.kl_from_last_build = self.last_build.measure(workload)
        self.last_build.enforce(findings.kl_from_last_build, Drift.LAST_BUILD, session.traits)


@dataclass(frozen=True)
class NoiseFloor:
    """Measure how far harmless changes move the output from the reference."""

    reference: Probe

    def run(self, session: TaskContext) -> None:
        session.findings.kl = session.workload.divergence_from(self.reference)


@dataclass(frozen=True)
class Predictions:
    """Record a yardstick's predictions, or measure how far a quantization's are from them."""

    tokens: int
    yardstick: Probe | None

    def run(self, session: TaskContext) -> None:
        findings, own = session.findings, session.workload.chunk_probe(self.tokens, self.yardstick)
        if self.yardstick:
            findings.kl = quality.divergence(self.yardstick, own)
            findings.same_top = quality.same_top(self.yardstick, own)
        else:
            findings.probe = own


@dataclass(frozen=True)
class Validation:
    """Check the output after `tokens` tokens, and again at full context if `fill_context`."""

    tokens: int
    this_build: OutputLimit
    last_build: OutputLimit
    fill_context: bool
    timing: Timing | None = None
    """A timing to run first, so that one trial does both."""

    def run(self, session: TaskContext) -> None:
        workload, findings = session.workload, session.findings
        if self.timing:
            self.timing.run(session)
        findings.kl = self.this_build.measure(workload)
        findings.kl_from_last_build = self.last_build.measure(workload)
        self.this_build.enforce(findings.kl, Drift.REFERENCE, session.traits)
        self.last_build.enforce(findings.kl_from_last_build, Drift.LAST_BUILD, session.traits)
        # The last build's reference comes first, since an upgrade can have broken this build's.
        references = filter(None, (self.last_build.reference, self.this_build.reference))
        fluency = next((each.fluency for each in references if each.fluency), None)
        with _blaming(session.traits):
            findings.checked_tokens = workload.check_generation(self.tokens, fluency)
        session.check_image(fluency)
        if self.fill_context:
            findings.full_context = workload.fill_context(session.settings, fluency)
            session.show_image(Stage.FILL)  # The pools that a full context grew are still held.


@contextlib.contextmanager
def _blaming(traits: Traits) -> Iterator[None]:
    """Have garbage in the block count against the knobs that are its likely cause."""
    try:
        yield
    except TrialAborted as aborted:
        if aborted.failure.status is Status.BAD_OUTPUT:
            refused = {"refused": traits.blamed_for_garbage}
            aborted.failure = aborted.failure.model_copy(update=refused)
        raise


@dataclass(frozen=True)
class LongConversation:
    """Time a prompt that nearly fills the context, and the turns after it: a ladder's rung."""

    def run(self, session: TaskContext) -> None:
        findings, settings = session.findings, session.settings
        session.warm_up()
        session.check_image(None)
        conversation = session.workload.conversations(
            1 if settings.shared_ctx else settings.parallel
        )
        findings.samples.append(conversation.begin())
        for turn in conversation.follow_up():
            findings.follow_ups.append(turn)
        findings.checked_tokens = conversation.check_answers()
        findings.full_context = findings.samples[0]
        session.show_image(Stage.FILL)


Task = Timing | Reference | NoiseFloor | Predictions | Validation | LongConversation
