"""A rig whose server is the stand-in for ik_llama.cpp."""

from support.rig import ROOMY, TESTS, Rig

HELP = {
    month: (TESTS / "data" / f"ik-help-{month}.txt").read_text() for month in ("april", "august")
}
"""What two real builds for the CPU printed in 2026."""


def with_cuda(month):
    """Return that help with the options that tune needs and only a build for a GPU lists."""
    listed = ("-dev,   --device dev1,dev2", "-devd,   --device-draft dev1,dev2")
    return HELP[month] + "".join(f"  {option}\n" for option in listed)


class IkRig(Rig):
    """`mainline` is a llama.cpp server on the same machine."""

    def __init__(self, folder, scenario=ROOMY, *, month="august", **settings):
        super().__init__(folder, scenario, ik_help=with_cuda(month), **settings)
        self.mainline, self.server = self.server, self.folder / "ik-llama-server"
        self.server.write_text(self.mainline.read_text().replace("fake_server", "ik_server"))
        self.server.chmod(0o755)
