"""Divergence between real quantizations, beside llama-perplexity's."""

import pytest

from support.perplexity import by_llama_perplexity, by_tune


def test_coarser_files_diverge_further_by_as_much_as_llama_perplexity_says(tmp_path):
    files, _ = by_tune(tmp_path / "run")

    ours = [file["kl"] for file in files]
    assert 0 < ours[0] < ours[1] < ours[2]
    theirs = [kl for kl, _, _ in by_llama_perplexity(tmp_path / "run")]
    assert ours == pytest.approx(theirs, rel=0.2, abs=0.002)
