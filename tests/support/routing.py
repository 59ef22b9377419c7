"""What a call of `moe_route` must give."""

import numpy as np

from nvkern import moe_route
from tests.support.quantizing import FP32, normal


def assert_distinct_and_in_range(ids, experts):
    assert ids.min() >= 0 and ids.max() < experts and (np.diff(np.sort(ids)) > 0).all()


def assert_right(results, logits, top_k, bias=None, **options):
    """With a bias, a token is let off if shaking that by a few fp32 steps changes the reference's choice."""
    ids, weights = moe_route(logits, top_k, bias=bias, **options)
    differs = (results[0] != ids).any(axis=1)
    assert_distinct_and_in_range(results[0], logits.shape[1])
    if bias is None:
        assert not differs.any()
    elif differs.any():
        assert differs.sum() <= 1 + len(logits) / 100
        shaken = bias.astype(FP32) + 1e-6 * normal((24, len(bias)), FP32)
        others = np.array([moe_route(logits[differs], top_k, bias=each, **options)[0] for each in shaken])
        assert (others == results[0][differs]).all(axis=2).any(axis=0).all()
    np.testing.assert_allclose(results[1][~differs], weights[~differs], rtol=4e-6, atol=0)
