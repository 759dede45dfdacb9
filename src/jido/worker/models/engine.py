"""The messages about a model, as the parent and its workers both read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jido.backends.engine import LAYER_MARK as LAYER_MARK
from jido.backends.engine import PHASE_MARK as PHASE_MARK
from jido.dtypes import Array
from jido.wire import Message


def with_arrays(kind: str, named: Mapping[str, Any], /, **fields: Any) -> Message:
    """What is not an array of plain numbers is left out."""
    plain = {n: v for n, v in named.items() if isinstance(v, np.ndarray) and v.dtype.kind in "fiub"}
    return Message(kind, {"names": list(plain), **fields}, list(plain.values()))


def absent_reply(error: ModuleNotFoundError) -> Message:
    """It is no failure, since another interpreter may have the package."""
    return Message("ok", {"absent": (error.name or "a module").partition(".")[0]})


def feeds_in(message: Message) -> dict[str, Array]:
    return dict(zip(message.fields["names"], message.arrays, strict=True))
