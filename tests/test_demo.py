"""`dmmc demo`, run in full."""

from unittest import mock

import numpy as np
from matplotlib.image import imread
from scipy.stats import ks_2samp

import dmmc
from dmmc import demo
from dmmc.cli import main


def test_demo_learns_both_mixtures_inside_the_orthant(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(demo, "picture", wraps=demo.picture) as picture:
        assert main(["demo"]) == 0
    printed = capsys.readouterr().out

    assert dmmc.derive(demo.geometric_brownian([[2, 0], [1, 2]])).text() in printed
    assert printed.count("outside the orthant: 0 of 20000") == 2
    for d, (held_out, samples) in enumerate(picture.call_args.args, start=1):
        assert samples.shape == (20_000, d)
        assert (samples > 0).all()
        # Clamping would pile samples up on the smallest value.
        assert ((samples == samples.min(axis=0)).sum(axis=0) == 1).all()
        for marginal in range(d):
            distance = ks_2samp(samples[:, marginal], held_out[:, marginal], method="asymp").statistic
            assert distance <= 0.03
            assert f"{distance:.4f}" in printed
    # Marginals alone would not notice the 2-D modes in the wrong corners.
    corners = [np.bincount((points > 2.6) @ [1, 2]) / len(points) for points in (held_out, samples)]
    np.testing.assert_allclose(*corners, atol=0.02)

    assert [path.name for path in tmp_path.iterdir()] == ["dmmc-demo.png"]
    assert imread(tmp_path / "dmmc-demo.png").std() > 0.05
