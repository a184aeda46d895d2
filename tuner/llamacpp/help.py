"""The options that a binary lists in its --help."""

import re
from dataclasses import dataclass

_FLAG = r"--?[A-Za-z][\w.-]*"
_OPTION = re.compile(
    rf"^(?P<flags>{_FLAG}(?:,\s+{_FLAG})*)(?: (?P<value>\S+(?: \S+)*))?(?P<text>.*(?:\n[ \t].*)*)",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    placeholder: str
    text: str

    @property
    def arity(self) -> int:
        if re.fullmatch(r"[A-Z]+ [A-Z]+", self.placeholder):
            return 2
        return 1 if self.placeholder else 0

    @property
    def choices(self) -> list[str]:
        """Empty where the help does not list them."""
        if listed := re.fullmatch(r"[{\[](.+)[}\]]", self.placeholder):
            return re.split("[,|]", listed[1])
        if re.fullmatch(r"[a-z][\w-]*(,[\w-]+)+", self.placeholder):
            return self.placeholder.split(",")
        if listed := re.search(r"allowed values: ([^(]+)", self.text):
            return re.findall(r"\w+", listed[1])
        return re.findall(r"^\s+- ([\w+]+):", self.text, re.MULTILINE)

    @property
    def takes_path(self) -> bool:
        return bool(re.search("FNAME|FILE|PATH", self.placeholder))

    @property
    def variable(self) -> str | None:
        """The environment variable that stands for it."""
        named = re.search(r"\(env: (\w+)\)", self.text)
        return named[1] if named else None

    @property
    def default(self) -> str | None:
        stated = re.search(r"default:\s+'?([\w.-]+)", self.text)
        return stated[1] if stated else None


Options = dict[str, Option]
"""By every spelling of every flag."""


def parse_help(text: str) -> Options:
    options = {}
    for match in _OPTION.finditer(text.replace("\r\n", "\n")):
        option = Option(
            tuple(re.split(r",\s+", match["flags"])), match["value"] or "", match["text"]
        )
        if "has been removed" not in " ".join(option.text.split()):
            options.update(dict.fromkeys(option.flags, option))
    return options
