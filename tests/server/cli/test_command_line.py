"""Bad input to whole commands."""

import json

import pytest

from tuner.cli.main import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "{folder}/tiney.gguf"], "Did you mean tiny.gguf"),
        (["--model", "{folder}"], "is given twice"),
        (["--model", "{model}"], "is given twice"),
        (["--ctx", "8k"], "beyond the 4096 tokens"),
        (["--ctx", "lots"], "--ctx: 'lots' is not a whole number"),
        (["--ctx", "512", "--prompt-tokens", "500"], "do not fit in a context of 512"),
        (["--time", "20"], "with a unit"),
        (["--gpus", "0"], "--gpus none"),
        (["--gpus", ""], "--gpus none"),
        (["--gpu", "0"], "Did you mean --gpus"),
        (["-ngl", "99"], "go after --"),
        (["--server", "{folder}"], "There is no llama-server in"),
        (["--server", "{model}"], "chmod +x"),
        (["--server", "/bin/true"], "is not a llama-server"),
        (["--server", "/bin/false"], "did not work"),
        (["--server", "conda-forge=../x"], "is not a llama.cpp build"),
        (["--space", "multigpu"], "Did you mean multi-gpu"),
        (["--out", "{folder}"], "is not empty"),
        (["--out", "{model}/run"], "Cannot write a run to"),
        (["--out", "/proc/run"], "Cannot write a run to"),
        (["--", "-fa", "off", "-ctv", "q8_0"], "needs flashAttn on"),
        (["--", "--mmproj", "{folder}/eyes.gguf"], "does not exist"),
    ],
)
def test_bad_input_exits_2_with_a_remedy(server, tiny_model, tmp_path, capsys, words, message):
    common = ["--json", "--model", tiny_model, "--server", server, "--out", tmp_path / "run"]
    words = [word.format(model=tiny_model, folder=tiny_model.parent) for word in words]

    assert main([*map(str, common), *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert json.loads(printed.out)["error"]["remedy"] in printed.err
    assert not (tmp_path / "run").exists()
