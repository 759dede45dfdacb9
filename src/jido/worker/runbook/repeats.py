"""Find silent corruption: hold each output of a call against its first, on the device."""

from typing import Any

import torch

from jido.backends.adapter import BadOutput, Launch

_TRIAL_CALLS, _LEAST_EQUAL = 8, 5
_BLOCK, _STRIP = 32, 1024
# Rounding gives every block nearly the same error. A flipped last bit in 16 gives 3.6 times that.
_MOST_OF_USUAL_ERROR = 3.0


def _bits(values: Any) -> Any:
    """As wide integers, which compare faster and have no NaN."""
    raw = values.reshape(-1).view(torch.uint8)
    return raw if len(raw) % 8 else raw.view(torch.int64)


class Repeats:
    def __init__(self, first: Any, tolerance: float, exact: bool) -> None:
        """`exact`: the library promises the same bits from every call."""
        self.first, self.exact, self.compared = first, exact, 0
        self._tolerance = tolerance
        self._mismatched = torch.zeros((), dtype=torch.int64, device=first.device)

    @property
    def mismatched(self) -> int:
        return int(self._mismatched)

    def learn_if_exact(self, launch: Launch) -> None:
        """A kernel that adds in no fixed order hardly ever repeats. A faulty device mostly does."""
        last, equal = self.first, 0
        for _ in range(0 if self.exact else _TRIAL_CALLS):
            output = launch().clone()
            equal += torch.equal(_bits(output), _bits(last))
            last = output
        self.exact = self.exact or equal >= _LEAST_EQUAL

    def compare(self, output: Any) -> None:
        """It does not wait for the device, so a load does not pause for it."""
        if self.exact:
            differs = (_bits(output) != _bits(self.first)).any()
        else:
            gap = (output - self.first).abs_().max()
            differs = ~(gap <= 2 * self._tolerance * self.first.abs().max())
        self._mismatched += differs
        self.compared += 1


def check_every_block(a: Any, b: Any, product: Any) -> None:
    """A bad unit can be given the same tile in every call, and spoil it in the same way.

    No repeat shows that, so the whole product is held against one in a wider type.
    """
    wider = torch.float64 if product.dtype == torch.float32 else torch.float32
    b, squares = b.to(wider), []
    for rows, found in zip(a.split(_STRIP), product.split(_STRIP), strict=True):
        error = (found.to(wider) - rows.to(wider) @ b).square_()
        squares.append(torch.nn.functional.avg_pool2d(error[None], _BLOCK).flatten())
    errors = torch.cat(squares).sqrt_().cpu()
    if bad := int((~(errors <= _MOST_OF_USUAL_ERROR * errors.nanmedian())).sum()):
        raise BadOutput(
            f"{bad:,} of the product's {len(errors):,} blocks are further from the right answer "
            "than rounding explains"
        )
