"""Carrying out a trial's orders on a server that is ready."""

from dataclasses import dataclass, field
from functools import cache

from tuner.records import Boot, Objective, Params, Phase, Probe, Sample, Settings, Status, Turn
from tuner.runners import Orders
from tuner.space.knobs import cache_of, is_quantized
from tuner.workloads.endpoint import TrialAborted
from tuner.workloads.quality import divergence
from tuner.workloads.speed import Workload


@dataclass
class Findings:
    """Filled in as the trial goes, so that a failure keeps what came before it."""

    samples: list[Sample] = field(default_factory=list)
    throughput_tps: float | None = None
    probe: Probe | None = None
    kl: float | None = None
    kl_from_last_build: float | None = None
    full_context: Sample | None = None
    follow_ups: list[Turn] = field(default_factory=list)


def exercise(
    workload: Workload, boot: Boot, orders: Orders, settings: Settings, findings: Findings
) -> None:
    if orders.timed:
        workload.warm_up()
        _time(workload, boot, orders, settings, findings)
    if orders.probe_tokens:
        _check_output(workload, boot, orders, orders.probe_tokens, findings)
    if orders.fill:
        findings.full_context = workload.fill_context(settings)
    if orders.converse:
        workload.warm_up()
        conversation = workload.conversation()
        findings.samples.append(conversation.begin())
        for turn in conversation.follow_up():
            findings.follow_ups.append(turn)
        conversation.check_answers()
        findings.full_context = findings.samples[0]


def _check_output(
    workload: Workload, boot: Boot, orders: Orders, tokens: int, findings: Findings
) -> None:
    probe = cache(workload.probe)
    if boot.phase is Phase.REFERENCE:
        findings.probe = probe(tokens)
    if reference := orders.reference:
        findings.kl = divergence(reference, probe(reference.tokens))
    if reference := orders.last_build:
        findings.kl_from_last_build = divergence(reference, probe(reference.tokens))
    gate(findings.kl, boot.params, orders)
    gate(findings.kl_from_last_build, boot.params, orders, "the last good build")
    if boot.phase is not Phase.REFERENCE:
        workload.check_generation(tokens)


def _time(
    workload: Workload, boot: Boot, orders: Orders, settings: Settings, findings: Findings
) -> None:
    drafting = str(boot.params.get("specType", ""))
    depends_on_text = drafting or boot.params.get("moeCacheMib")
    samples = workload.varied_samples() if depends_on_text else workload.samples(orders.rival_tps)
    for sample in samples:
        findings.samples.append(sample)
        ttft_s = findings.samples[0].ttft_s
        if settings.max_ttft_s and ttft_s > settings.max_ttft_s:
            cause = f"first token after {ttft_s:.2f} s, over --max-ttft {settings.max_ttft_s:g}"
            raise TrialAborted(Status.OVER_LIMIT, cause)
    if not orders.rival_drafts and all(sample.looped for sample in findings.samples):
        findings.samples.clear()
        raise TrialAborted(Status.BAD_OUTPUT, "every answer loops, which would flatter drafting")
    # N-grams may find nothing to draft in a text. A model always has something.
    if "draft-" in drafting and not any(sample.drafted for sample in findings.samples):
        refused = {"specType": drafting}
        raise TrialAborted(Status.UNSUPPORTED, "the server drafted nothing", refused=refused)
    if settings.objective is Objective.THROUGHPUT and settings.parallel > 1:
        findings.throughput_tps = workload.throughput_tps(settings)


def gate(kl: float | None, params: Params, orders: Orders, source: str = "f16") -> None:
    """End the trial if its output is too far from the reference."""
    if kl is None or orders.max_kl is None or kl <= orders.max_kl:
        return
    # A quantized cache is the usual cause, unless an experimental split is there to be blamed.
    blamed = is_quantized(params) and params.get("splitMode") != "tensor"
    raise TrialAborted(
        Status.BAD_OUTPUT,
        f"its output is a KL divergence of {kl:.4f} from {source}, over --max-kl {orders.max_kl:g}",
        refused=cache_of(params) if blamed else {},
    )
