"""Assertions and small tools that the test files share. A statistical one fails by chance about once in 10⁴."""

import numpy as np
import torch
from scipy import stats


def seeded(seed=0, device="cpu"):
    return torch.Generator(device).manual_seed(seed)


def value_and_gradient(function, out, upstream=None):
    out = out.detach().requires_grad_()
    value = function(out)
    upstream = torch.ones_like(value) if upstream is None else upstream.to(value)
    return value.detach(), torch.autograd.grad(value, out, upstream)[0]


def assert_close(found, expected, rtol, floor=0.0):
    """Entries agree to `rtol` of their own size, plus `floor` times the largest expected in their sample."""
    found, expected = (torch.as_tensor(x, dtype=torch.float64).detach().cpu() for x in (found, expected))
    assert found.shape == expected.shape
    found, expected = (x.reshape(len(x) if x.ndim else 1, -1) for x in (found, expected))
    size = expected.abs().nan_to_num(posinf=0)
    error = torch.where(found == expected, 0, (found - expected).abs()).nan_to_num(nan=torch.inf)
    excess = error / (rtol * size + floor * size.amax(1, keepdim=True) + 1e-300)
    worst = np.unravel_index(int(excess.argmax()), excess.shape)
    assert excess[worst] <= 1, f"{found[worst].item()!r} should be {expected[worst].item()!r} in sample {worst[0]}"


def ks_limit(count):
    """The Kolmogorov–Smirnov distance that so many exact samples stay within."""
    return 2.2 / count**0.5


def assert_standard_normal(noise):
    """The columns are independent standard normals."""
    noise = noise.double().cpu().numpy()
    for column in noise.T:
        assert stats.kstest(column, "norm").statistic < ks_limit(len(noise))
    assert np.abs(noise.T @ noise / len(noise) - np.eye(noise.shape[1])).max() < 6 / len(noise) ** 0.5


def assert_frequencies(states, law):
    """Each state's count is a plausible binomial one, and so exactly zero where its probability is."""
    counts = torch.bincount(states.flatten().cpu(), minlength=len(law)).numpy()
    law = np.clip(np.asarray(law), 0, 1)
    low, high = stats.binom.interval(1 - 1e-5 / len(law), states.numel(), law)
    assert ((low <= counts) & (counts <= high)).all(), f"{counts} should be near {states.numel() * law}"
