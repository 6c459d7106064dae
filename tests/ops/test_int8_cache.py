"""That the int8 cache's cases tell right rounding from wrong, and that it is an extension."""

import pytest
import torch

from polyrail import ops
from polyrail.ops.attention import round_heads
from polyrail.ops.cases.attention import cases
from polyrail.ops.conformance import check

CASES = [case for case in cases() if case.op.int8_cache]


def passes(case, rounding, dtype):
    class Kernel(ops.Attention):
        extensions = ("relative_reach", "prefixed", "int8_cache", "latent_dim")

        def write(self, cache, k, v, slots):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("polyrail.ops.attention.round_heads", rounding)
                super().write(cache, k, v, slots)

    return check(case, ops.OpRegistry([Kernel], dtype, dtype), torch.device("cpu")).passed


def truncated(x):
    _, scales = round_heads(x)
    return (x / scales[..., None]).nan_to_num().trunc(), scales


def by_inverse_with_ties_away(x):
    largest = x.float().abs().amax(-1)
    steps = (x * (127 / largest)[..., None]).nan_to_num()
    return (steps + steps.sign() / 2).trunc(), largest / 127


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.label)
def test_wrong_codes_fail_the_widest_tolerance_and_other_ties_pass_the_narrowest(case):
    assert not passes(case, truncated, torch.bfloat16)
    assert passes(case, by_inverse_with_ties_away, torch.float32)


def test_a_kernel_that_does_not_know_of_it_is_passed_over(caplog):
    class Unaware(ops.Attention):
        provider = "unaware"

    bound = ops.OpRegistry([Unaware], torch.float16, torch.float16).bind(CASES[0].op)
    assert (bound.provider, bound.cache_dtype) == ("reference", torch.int8)
    assert "unaware: it does not implement int8_cache" in caplog.text
