import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.kernels.budget import Budget
from jido.schema.settings import Settings


@pytest.mark.parametrize(
    ("flops", "call_s", "forecast_s"), [(1e8, 0.01, 1), (1e5, 0.01, None), (1e8, 1e-4, None)]
)
def test_only_a_case_with_real_work_foretells_a_larger_one(flops, call_s, forecast_s):
    budget = Budget(Settings(), 10)
    budget.learn("kind", flops, call_s)
    assert budget.forecast_s("kind", 1e10) == pytest.approx(forecast_s)


def test_the_options_for_a_slow_case_have_round_values():
    assert Budget(Settings(), 50).obstacle(4.5, named=False) == "--timeout 50 --budget 500"
    assert Budget(Settings(), 50).obstacle(4.5, named=True) is None


@given(st.floats(0.01, 1e4), st.integers(1, 3000), st.booleans(), st.none() | st.floats(1, 1000))
def test_the_options_that_a_skipped_case_names_are_enough(call_s, cases, named, budget_s):
    words = (Budget(Settings(budget_s=budget_s), cases).obstacle(call_s, named) or "").split()
    raised = {f"{flag[2:]}_s": int(n) for flag, n in zip(words[::2], words[1::2], strict=True)}
    then = Budget(Settings(**{"budget_s": budget_s, **raised}), cases)
    assert then.obstacle(call_s, named) is None
