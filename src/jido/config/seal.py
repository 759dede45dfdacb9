"""A last line for scripts and suites that jido writes, which shows whether they were edited."""

from hashlib import sha256
from pathlib import Path

_MOST_BYTES = 1 << 24


def sealed(text: str, command: str) -> str:
    """`text` must end with a line break."""
    checksum = sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
    return f"{text}# Once edited, this file is yours: jido {command} leaves it. ({checksum})\n"


def is_unedited(path: Path, command: str) -> bool:
    """Whether the file is exactly as that command wrote it."""
    with path.open("rb") as file:
        text = file.read(_MOST_BYTES).decode(errors="surrogateescape")
    return text == sealed(text[: text.rfind("\n", 0, -1) + 1], command)
