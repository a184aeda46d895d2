"""Flags in place of knobs' names, and lines that break neither flags nor figures."""

import subprocess

import pytest

from tuner.engines.llamacpp import SERVING
from tuner.launches.served import ServedCommand
from tuner.report.phrases import in_flags, wrap

KEPT_WHOLE = ["--n-cpu-moe 12", "-ts 17,16", "51.6 tok/s", "+0.8% to +34.1%", "1.1 GiB"]


@pytest.mark.parametrize(
    ("label", "spelt"),
    [
        ("flashAttn=off nCpuMoe=2", "-fa off --n-cpu-moe 2"),
        ("noOpOffload=True hipblaslt=1", "--no-op-offload ROCBLAS_USE_HIPBLASLT=1"),
        ("overrideTensor=t=CPU", "-ot t=CPU"),
        ("poll=50", "poll=50"),
        ("llama.cpp --fit", "llama.cpp --fit"),
    ],
)
def test_a_label_is_shown_as_flags(label, spelt):
    assert in_flags(label) == spelt


@pytest.mark.parametrize("piece", KEPT_WHOLE)
def test_no_flag_or_figure_is_broken_wherever_it_falls(piece):
    for before in range(55, 82):
        text = f"{'x' * (before - 3)} ab {piece}; and so on"
        lines = wrap(text).splitlines()

        assert any(piece in line for line in lines)
        assert " ".join(lines) == text
        assert max(map(len, lines)) <= 80


@pytest.mark.parametrize("columns", range(30, 50, 3))
def test_a_command_is_broken_between_flags_and_still_runs_the_same(columns):
    words = [
        "-m",
        "it's -a  b.gguf",
        "-ngl",
        "-1",
        "--fit",
        "off",
        "-ot",
        'x "y" -z',
        "--jinja",
    ] * 2
    served = ServedCommand(SERVING, ["printf", "%s|", *words], [], {"A": "1 2"}, ["B"])
    _, *lines = served.printed(columns).splitlines()

    assert max(map(len, lines)) <= columns
    assert sum("--fit off" in line for line in lines) == 2
    assert (
        subprocess.check_output(["sh", "-c", "\n".join(lines)], text=True) == "|".join(words) + "|"
    )
