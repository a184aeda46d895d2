"""The FINAL record."""

from tuner.records import Final, Job
from tuner.search.confirm import Outcome
from tuner.search.labels import BASELINE, FINAL
from tuner.store.results import summarise


def final_record(outcome: Outcome, job: Job) -> Final:
    boots, proof = outcome.boots, outcome.proof
    fields = dict(summarise(boots, FINAL))
    if proof:  # The peak that matters in service is the one at full context.
        fullest = summarise([*boots, proof], FINAL)
        fields |= {"vram": fullest.vram, "vram_total": fullest.vram_total}
    at_depth = proof.full_context if proof else None
    return Final(
        **fields,
        command=boots[0].command,
        env=boots[0].env,
        validated_ctx=job.ctx if at_depth else None,
        full_context_tps=round(at_depth.decode_tps, 2) if at_depth else None,
        verdict=outcome.verdict,
        baseline=summarise(outcome.baseline_boots, BASELINE) if outcome.baseline_boots else None,
        decode_gain=outcome.decode_gain,
        prefill_gain=outcome.prefill_gain,
    )
