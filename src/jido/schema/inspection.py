"""What one saved output of a vendor tool or a benchmark says."""

from typing import Any, Literal

from jido.schema.device import Device
from jido.schema.machine import Cpu
from jido.schema.network import Network
from jido.schema.qualification import Xid
from jido.schema.record import Notice, Record

Part = Literal["first", "second", "total"]


class Measurement(Record):
    name: str
    value: float
    """As the tool printed it."""
    unit: str
    device: str | None = None
    peer: str | None = None
    size: int | None = None
    """Of the message, in bytes."""
    shape: str | None = None
    """MxKxN, whatever order the tool prints."""
    part: Part | None = None
    """Of a copy both ways between GPUs: one direction, the other, or their sum."""
    settings: dict[str, str] | None = None
    """The other columns of a row of llama-bench."""


class Inspection(Record):
    file: str | None = None
    host: str | None = None
    """As a launcher labelled it: a host, a set of hosts, a container or a task."""
    tool: str | None
    devices: list[Device] = []
    measurements: list[Measurement] = []
    findings: list[Notice] = []
    checked: list[str] = []
    not_checked: list[str] = []
    """What the file does not show, so that no finding about it means nothing."""
    versions: dict[str, str] = {}
    facts: dict[str, Any] = {}
    """How a benchmark was run and how it ended. What its log does not say is None."""
    xids: list[Xid] = []
    cpu: Cpu | None = None
    memory_bytes: int | None = None
    nics: dict[str, str | None] = {}
    network: Network | None = None
