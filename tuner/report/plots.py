"""Which charts each kind of result gets."""

from collections.abc import Callable, Iterable, Sequence

from tuner.records import Bench, BenchRow, Final, Ladder, Rung, Spread, Status, Verdict
from tuner.report.bench import name_of
from tuner.report.charts import Chart, Point, Series, chart, doubling_axis, sequence_axis
from tuner.report.ladder import by_model
from tuner.report.subjects import Row, Tuning
from tuner.units import format_count, plural

_DECODE = "decode, tok/s"
_COLOURS = 6


def trial_charts(tuning: Tuning, band: tuple[float, float] | None) -> list[Chart]:
    def against(figure: Callable[[Row], float | None]) -> list[Series]:
        def points(rows: Iterable[Row | None]) -> list[Point]:
            known = ((row, figure(row)) for row in rows if row)
            return [
                Point(x, r.decode, f"{r.label}: {r.decode:.1f} tok/s")
                for r, x in known
                if x and r.decode
            ]

        return [
            Series("trial", points(row for row in tuning.rows if row.status == Status.OK), "trial"),
            Series(
                "pruned or failed", points(r for r in tuning.rows if r.status != Status.OK), "lost"
            ),
            Series(
                "baseline",
                points([tuning.baseline] * (tuning.verdict is Verdict.IMPROVED)),
                "baseline",
            ),
            Series("FINAL", points([tuning.final]), "final"),
        ]

    memory = chart(
        "Speed against VRAM", "peak VRAM, MiB", _DECODE, against(lambda r: r.vram_total), band
    )
    memory = memory or chart(
        "Speed against RAM", "peak RAM, MiB", _DECODE, against(lambda r: r.ram_mib), band
    )
    prefill = chart(
        "Decode against prefill", "prefill, tok/s", _DECODE, against(lambda r: r.prefill), band
    )
    return [each for each in (memory, prefill) if each]


def history_chart(finals: Sequence[Final], tie: float) -> Chart | None:
    if len(finals) < 2:
        return None
    points = [
        Point(
            index,
            f.avg_tps,
            f"{f.server_version or 'first tune'}: {f.avg_tps:.1f} tok/s",
            f.avg_tps * tie / 2,
        )
        for index, f in enumerate(finals)
    ]
    axis = sequence_axis("round", [str(final.round) for final in finals])
    return chart("Speed across builds", axis, _DECODE, [Series("FINAL", points, "c0", joined=True)])


def ladder_charts(ladder: Ladder) -> list[Chart]:
    def curves(figure: Callable[[Rung], float | None]) -> list[Series]:
        def points(rows: Iterable[Rung]) -> list[Point]:
            known = ((row, figure(row)) for row in rows if row.status is Status.OK)
            return [
                Point(r.ctx, y, f"{format_count(r.ctx)}, {r.placement}: {y:,g}")
                for r, y in known
                if y
            ]

        return _curves({model: points(rows) for model, rows in by_model(ladder).items()})

    axis = doubling_axis("context, tokens", [row.ctx for row in ladder.rows])
    charts = [
        chart("Decode by context", axis, _DECODE, curves(lambda row: row.decode_tps)),
        chart("Prefill by context", axis, "prefill, tok/s", curves(lambda row: row.prefill_tps)),
        chart("Time to first token", axis, "seconds", curves(lambda row: row.ttft_s)),
        chart("VRAM by context", axis, "peak MiB", curves(lambda row: row.vram_mib)),
    ]
    return [each for each in charts if each]


def bench_charts(bench: Bench) -> list[Chart]:
    def curves(
        size: str, name: Callable[[BenchRow], str], figure: Callable[[BenchRow], Spread | None]
    ) -> list[Series]:
        grouped: dict[str, list[Point]] = {}
        for row in bench.rows:
            if spread := figure(row):
                test = name_of(row.prompt_tokens, row.gen_tokens, row.parallel)
                tip = f"{test}: {spread.mean:,.1f}"
                point = Point(getattr(row, size), spread.mean, tip, spread.deviation or 0)
                grouped.setdefault(name(row), []).append(point)
        return _curves(grouped)

    def by_streams(row: BenchRow) -> str:
        return f"{row.gen_tokens} out, {plural(row.parallel, 'stream')}"

    def by_sizes(row: BenchRow) -> str:
        return f"{row.prompt_tokens} in, {row.gen_tokens} out"

    depth = doubling_axis("prompt, tokens", [row.prompt_tokens for row in bench.rows])
    streams = doubling_axis("streams", [row.parallel for row in bench.rows])
    charts = [
        chart(
            "Decode by prompt length, per stream",
            depth,
            _DECODE,
            curves("prompt_tokens", by_streams, lambda r: r.decode_tps),
        ),
        chart(
            "Prefill by prompt length, in total",
            depth,
            "prefill, tok/s",
            curves("prompt_tokens", by_streams, lambda r: r.prefill_total_tps),
        ),
    ]
    if len(streams.ticks) > 1:
        totals = curves("parallel", by_sizes, lambda row: row.decode_total_tps)
        charts.append(chart("Decode by concurrency, in total", streams, _DECODE, totals))
    return [each for each in charts if each]


def _curves(named: dict[str, list[Point]]) -> list[Series]:
    """Once the colours are used up they come round again, dashed."""
    return [
        Series(
            name, points, f"c{index % _COLOURS}" + " dashed" * (index // _COLOURS % 2), joined=True
        )
        for index, (name, points) in enumerate(named.items())
    ]
