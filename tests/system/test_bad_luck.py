"""On a real server, one crash, hang or pause decides nothing."""

import json
import random
import shlex
import signal
import time

import psutil

from support.command import TUNE, final_in, read_lines, run_tune, running, trials_in, wait_until

FEWEST_TRIALS = 8
"""The baseline, a rival, the two references and two pairs. Noise can add more pairs."""


class Disturbed:
    """A real run whose winner is beyond doubt, with a server that counts its boots."""

    def __init__(self, server, model, folder, at_boot=0, instead=":"):
        folder.mkdir()
        self.run, self.boots, wrapper = folder / "run", folder / "boots", folder / "llama-server"
        wrapper.write_text(f"""#!/bin/sh
            case "$*" in *--port*)
                echo $$ >> {self.boots}
                [ $(wc -l < {self.boots}) = {at_boot} ] && {{ {instead}; }}
            esac
            exec {shlex.quote(str(server))} "$@"
        """)
        wrapper.chmod(0o755)
        # The default is always a candidate, and any third value would tie with it.
        (space := folder / "space.yaml").write_text("knobs: {ub: [1, 512]}")
        self.arguments = [
            *("--model", model, "--server", wrapper, "--out", self.run, "--space", space),
            *("--baseline=-ub 1", "--objective", "prefill", "--gpus", "none", "--ctx", 512),
            *("--prompt-tokens", 256, "--gen-tokens", 64, "--", "-t", 1),
        ]

    def answer(self):
        final = final_in(self.run)
        return final["verdict"], final["params"]

    def pause(self, at_boot, seconds):
        """Run tune, and stop it and its server once that boot is past its first request."""
        with running([*TUNE, *self.arguments]) as tune:
            wait_until(lambda: len(read_lines(self.boots)) >= at_boot, 300)
            log = self.run / "logs" / f"{at_boot:04}.log"
            wait_until(lambda: log.read_text().count("processing task") > 1)
            everyone = [psutil.Process(tune.pid), psutil.Process(read_lines(self.boots)[-1])]
            for process in everyone:
                process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            for process in reversed(everyone):
                process.send_signal(signal.SIGCONT)
            assert tune.wait(300) == 0


def test_one_crash_hang_or_pause_of_a_real_server_changes_nothing(
    source_server, tiny_model, tmp_path
):
    calm = Disturbed(source_server, tiny_model, tmp_path / "calm")
    run_tune(*calm.arguments)
    assert calm.answer()[0] == "improved"
    crash_at, hang_at = random.Random(1).sample(range(1, FEWEST_TRIALS + 1), 2)

    dies_at_work = (
        "(until grep -q launch_slot /proc/$$/fd/1; do sleep .02; done; kill -SEGV $$) & :"
    )
    crashed = Disturbed(source_server, tiny_model, tmp_path / "crash", crash_at, dies_at_work)
    run_tune(*crashed.arguments)
    hung = Disturbed(source_server, tiny_model, tmp_path / "hang", hang_at, "exec sleep 999")
    run_tune(*hung.arguments)
    paused = Disturbed(source_server, tiny_model, tmp_path / "pause")
    paused.pause(at_boot=1, seconds=40)

    for disturbed, cause in ((crashed, "SIGSEGV"), (hung, "still loading"), (paused, "paused")):
        assert disturbed.answer() == calm.answer()
        assert cause in json.dumps([trial["voided"] for trial in trials_in(disturbed.run)])
