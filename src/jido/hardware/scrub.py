"""Take host names, user names and serial numbers out of a recording."""

import os
import platform
import re
from collections.abc import Mapping

HIDDEN = "removed"
GUID_NAME = re.compile(r"(?<=[a-z]x)[0-9a-f]{16}\b")
"""udev can name an RDMA adapter after its GUID, as in ibx0c42a10300a1b2c3."""
_KEY = (
    r"[\w ()-]{0,40}?(?:serial|host_?name|unique id|guid|clusteruuid|fru_id|\bpdi\b)[\w ()-]{0,40}"
)
_RULES = [
    (re.compile(pattern, re.IGNORECASE | re.MULTILINE | re.DOTALL), replacement)
    for pattern, replacement in (
        (r"<(processes|accounted_processes)>.*?</\1>", r"<\1></\1>"),
        (rf"(<{_KEY}>)[^<]+(?=</)", rf"\1{HIDDEN}"),
        (rf'("{_KEY}"\s*:\s*)(?:"[^"]*"|\d+)', rf'\1"{HIDDEN}"'),
        (rf"^([ \t]*{_KEY}[ \t]*:[ \t]*)\S[^\n]*", rf"\1{HIDDEN}"),
        # rocminfo's "Uuid" is the chip's serial. NVIDIA's UUIDs stay: devices are joined by them.
        (r"^([ \t]*Uuid:[ \t]*GPU-)[0-9a-f]{16}", r"\1XX"),
        # The kernel's build host, in amd-smi's driver version.
        (r"\([\w.-]+@[\w.-]+\)", f"({HIDDEN})"),
    )
]
_LONGEST_PLAIN_NAME = 6
_SMALL_WORDS = re.compile(r".?|a[nst]|b[ey]|i[fnst]|no|o[fnr]|to|up", re.IGNORECASE)
_BEFORE_A_MODEL = "".join(
    f"(?<!{word} )" for word in ("NVIDIA", "Tesla", "RTX", "GRID", "AMD", "Instinct", "Arc")
)
_CGROUP_ROOT = "/sys/fs/cgroup/"
_PLAIN_SETTING = re.compile(r"[\w ,.:=+^{}\[\]-]*")
_PLAIN_FLAG_VALUE = re.compile(r"|true|false|-?[\d.]+", re.IGNORECASE)


def public_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Any word in XLA_FLAGS could be a folder, so its flags keep only numbers, true and false."""
    public = {k: v if _PLAIN_SETTING.fullmatch(v) else HIDDEN for k, v in variables.items()}
    if "XLA_FLAGS" in variables:
        flags = re.findall(r"(?<!\S)(--xla_\w+)(=?)(\S*)", variables["XLA_FLAGS"])
        public["XLA_FLAGS"] = " ".join(
            name + sign + (value if _PLAIN_FLAG_VALUE.fullmatch(value) else HIDDEN)
            for name, sign, value in flags
        )
    return public


class Scrubber:
    def __init__(self, cgroups: str) -> None:
        """A cgroup's path names users, jobs and containers, so each part gets a number."""
        paths = [line.split(":", 2)[-1] for line in cgroups.splitlines()]
        parts = dict.fromkeys(part for path in paths for part in path.split("/"))
        self._aliases = {
            part: f"group{n}" for n, part in enumerate(parts) if part not in ("", "..")
        }
        self._guids: dict[str, str] = {}
        self._mounts = {
            name
            for line in cgroups.splitlines()
            for controllers in line.split(":")[1:2]
            for name in (controllers, *controllers.split(","))
        }

    def _aliased(self, path: str) -> str:
        return "/".join(self._aliases.get(part, part) for part in path.split("/"))

    def without_guids(self, text: str) -> str:
        guids = self._guids
        return GUID_NAME.sub(lambda guid: guids.setdefault(guid[0], f"{len(guids):016x}"), text)

    def path(self, path: str) -> str:
        if not path.startswith(_CGROUP_ROOT):
            return self.without_guids(path)
        first, slash, rest = path.removeprefix(_CGROUP_ROOT).partition("/")
        first = first if first in self._mounts else self._aliased(first)
        return _CGROUP_ROOT + first + slash + self._aliased(rest)

    def text(self, path: str, text: str) -> str:
        if path == "/proc/self/cgroup":
            return re.sub(r"/.*", lambda match: self._aliased(match[0]), text)
        for pattern, replacement in _RULES:
            text = pattern.sub(replacement, text)
        return self.without_home(text)

    @staticmethod
    def without_host(text: str, free_text: bool) -> str:
        """A short plain name such as "gpu" may be a word of a tool's format, and stays there.

        So does a name such as "a" or "is" anywhere, and "H100" where it is the GPU's.
        """
        for name in (platform.node(), platform.node().partition(".")[0]):
            distinct = free_text or not name.isalpha() or len(name) > _LONGEST_PLAIN_NAME
            if distinct and not _SMALL_WORDS.fullmatch(name):
                alone = rf"{_BEFORE_A_MODEL}(?<![\w.-]){re.escape(name)}(?![\w-])"
                text = re.sub(alone, HIDDEN, text)
        return text

    @staticmethod
    def without_home(text: str) -> str:
        home = os.path.expanduser("~").rstrip("/\\")
        return text.replace(home + os.sep, "~" + os.sep) if home else text
