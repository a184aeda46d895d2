"""A rig whose server is the stand-in for ik_llama.cpp."""

from support.rig import ROOMY, TESTS, Rig

HELP = {
    month: (TESTS / "data" / f"ik-help-{month}.txt").read_text() for month in ("april", "august")
}
"""What two real builds for the CPU printed in 2026."""


class IkRig(Rig):
    """`mainline` is a llama.cpp server on the same machine."""

    def __init__(self, folder, scenario=ROOMY, *, month="august", **settings):
        super().__init__(folder, scenario, ik_help=HELP[month], **settings)
        self.mainline, self.server = self.server, self.folder / "ik-llama-server"
        self.server.write_text(self.mainline.read_text().replace("fake_server", "ik_server"))
        self.server.chmod(0o755)
