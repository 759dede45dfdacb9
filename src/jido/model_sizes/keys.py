"""Typed reading of a model's settings, which go by other names in each family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MOST_LAYERS = 10_000


class UnknownStructure(Exception):
    """The settings are sound, but this way of sizing them would give a wrong number."""


@dataclass(frozen=True)
class Keys:
    values: Mapping[str, Any]
    asked: set[str] = field(default_factory=set)
    """Shows which settings a size has not taken into account."""

    def get(self, name: str) -> Any:
        self.asked.add(name)
        return self.values.get(name)

    def overlaid(self, values: Mapping[str, Any]) -> "Keys":
        return Keys({**self.values, **values}, self.asked)

    def number(self, *names: str) -> int | None:
        """The first that is set. Of a value for each layer, the largest."""
        self.asked.update(names)
        for name in names:
            if numbers := self.numbers(name):
                return max(numbers)
        return None

    def numbers(self, name: str) -> list[int]:
        value = self.get(name)
        listed = value if isinstance(value, list) else [] if value is None else [value]
        for each in listed:
            if not isinstance(each, int | float) or not 0 <= each < 2**40 or each != int(each):
                raise ValueError(f"{name} is {str(each)[:40]!r}, not a whole number")
        return [int(each) for each in listed]

    def by_layer(self, name: str, layers: int) -> list[int] | None:
        """Of a setting that is one number, or one for each layer."""
        numbers = self.numbers(name)
        if len(numbers) == 1:
            return numbers * layers
        if 0 < len(numbers) < layers:
            raise ValueError(f"{name} lists {len(numbers)} of its {layers} layers")
        return numbers[:layers] or None

    def need(self, *names: str) -> int:
        if not (value := self.number(*names)):
            raise ValueError(f"it gives no {names[0]}")
        return value

    def layers(self, *names: str) -> int:
        if (layers := self.need(*names)) > _MOST_LAYERS:
            raise ValueError(f"no model has {layers} layers")
        return layers

    def text(self, *names: str) -> str | None:
        found = (self.get(name) for name in names)
        return next((value for value in found if isinstance(value, str)), None)

    def flag(self, name: str) -> bool:
        value = self.get(name)
        if not isinstance(value, bool | None):
            raise ValueError(f"{name} is {str(value)[:40]!r}, not true or false")
        return bool(value)
