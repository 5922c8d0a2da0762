"""`nll` is a bound, and with the exact network it is the likelihood itself."""

import copy
import functools
import math
import pickle

import numpy as np
import pytest
import sympy as sp
import torch
from oracles.checks import seeded
from oracles.diffusion import Mixture
from oracles.likelihood import SmallChain, Steady, assert_mean, mixture_log_density, ripple, score_of
from oracles.processes import CHAINS, DIFFUSIONS
from test_docs import run
from torch.distributions import Beta, Cauchy, Dirichlet, Gamma, Normal, Poisson, Uniform

import dmmc
from dmmc import processes

compiled = functools.partial(dmmc.compile, backend="torch")


def flat_logits(x, t):
    return torch.zeros(*x.shape, 5)


def assert_tight(model, net, x0, log_density, slack=2e-3, draws=16, **options):
    """On average over the data, and over its least likely part, which a wrong law with the right entropy would fail."""
    bound = model.nll(net, x0, draws=draws, generator=seeded(), **options)
    assert bound.shape == (len(x0),)
    assert_mean(bound + log_density, 0, slack)
    assert_mean((bound + log_density)[log_density <= log_density.quantile(0.3)], 0, slack)
    return bound


@pytest.mark.parametrize("schedule", ["linear", "cosine", "log_linear"])
def test_flat_logits_cost_log_4_a_token_under_any_masking_schedule(schedule):
    model = compiled(processes.masking(5, schedule=schedule))
    bound = model.nll(flat_logits, torch.randint(4, (256, 8)), draws=128)
    assert bound.mean().item() == pytest.approx(11.0904, abs=2e-3)
    assert (bound.perplexity, bound.bits_per_dim) == pytest.approx((4, 2), abs=1e-3)


def test_integer_pixels_are_refused_and_dequantised_a_flat_model_gives_8_bits():
    model, pixels = compiled(processes.reflected()), torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8)
    with pytest.raises(dmmc.Error, match="dequantisation"):
        model.nll(lambda x, t: 0 * x, pixels)
    assert model.nll(lambda x, t: 0 * x, pixels, levels=256, draws=16).bits_per_dim == pytest.approx(8, abs=5e-4)


def test_dequantised_levels_get_the_probability_of_their_bins():
    model, levels = compiled(processes.variance_preserving(), "score"), torch.randint(64, (1000, 2))
    bins = Normal(0.0, 1.0).cdf(torch.linspace(-2, 2, 65)).diff()
    assert_tight(model, lambda x, t: -x, levels, bins[levels].log().sum(1), levels=64, span=(-2, 2))
    with pytest.raises(dmmc.Error, match="span must be"):
        model.nll(lambda x, t: -x, levels, levels=64)
    with pytest.raises(dmmc.Error, match="integers from 0 to 31"):
        model.nll(lambda x, t: -x, levels, levels=32, span=(-2, 2))


@pytest.mark.parametrize(
    ("name", "predict"),
    [("vp", "noise"), ("sub_vp", "velocity"), ("rectified_flow", "data"), ("gbm_correlated", "score")],
)
def test_it_is_tight_on_gaussian_laws(name, predict):
    data = Mixture(DIFFUSIONS[name], sites=2)
    model, x0 = DIFFUSIONS[name].compile(predict).calibrate(data.draw(8000)), data.draw(1000)
    assert_tight(model, data.network(predict), x0, mixture_log_density(data, x0), slack=0.02)


def test_the_prior_is_scored_against_the_given_reference():
    """With almost no noise the samples are the reference's own, whatever the network."""
    law, x0 = Normal(1.0, 2.0), torch.randn(2000, 3)
    model = compiled(dmmc.Generator(dmmc.Real(), diffusion=1e-4, reference=law), "score")
    assert_tight(model, lambda x, t: 0 * x, x0, law.log_prob(x0).sum(1))


def test_a_prompt_is_conditioned_on_and_padding_may_hold_anything():
    process = DIFFUSIONS["off_centre"]
    data, first = Mixture(process, sites=2), Mixture(process)
    model, x0 = process.compile().calibrate(data.draw(8000)), data.draw(1000)
    given = mixture_log_density(data, x0) - mixture_log_density(first, x0[:, 0])
    net = data.network("noise", clean=torch.tensor([True, False]))
    assert_tight(model, net, x0, given, slack=0.01, mask=[False, True])

    assert model.nll(
        lambda x, t: 0 * t[:, None].expand(-1, 2), [[0.3, math.nan]], mask=[True, False], draws=2
    ).isfinite()

    tokens, mask = torch.tensor([[1, 2, -100], [-100, -100, -100]]), [[1, 1, 0], [0, 0, 0]]
    bound = compiled(processes.masking(5)).nll(flat_logits, tokens, mask=mask)
    assert bound.tolist() == pytest.approx([2 * math.log(4), 0], abs=0.02)
    assert bound.perplexity == pytest.approx(4, abs=0.05)


def test_it_is_tight_with_a_velocity_that_the_data_lacks():
    """The data and the velocity start in the stationary law, so the score never changes."""
    E, x0 = dmmc.Real(2), torch.randn(2000)
    terms = [E.x[1], -E.x[0] - 2 * E.x[1]], sp.diag(0, 4)
    generator = dmmc.Generator(E, *terms, horizon=8, auxiliary={E.x[1]: Normal(0.0, 1.0)})
    assert_tight(compiled(generator, "score"), lambda x, t: -x, x0, Normal(0.0, 1.0).log_prob(x0))
    # A start that is not quite normal is drawn, where a normal one is integrated out.
    law = torch.distributions.Independent(Normal(torch.zeros(2), 1.0), 1)
    start = {E.x[1]: torch.distributions.StudentT(1e5)}
    generator = dmmc.Generator(E, *terms, reference=law, auxiliary=start)
    assert_tight(compiled(generator, "score"), lambda x, t: -x, x0, Normal(0.0, 1.0).log_prob(x0))


def test_it_is_tight_on_wide_sites_and_with_parameters_by_site():
    E, mixing = dmmc.Real(20), np.eye(20) + np.random.default_rng(0).normal(size=(20, 20)) / 10
    covariance = torch.tensor(mixing @ mixing.T)
    law = torch.distributions.MultivariateNormal(torch.zeros(20).double(), covariance)
    model = compiled(dmmc.Generator(E, -E.x, dmmc.Table("D", 2 * covariance.numpy()), horizon=8), "score")
    x0 = law.sample((500,))
    assert_tight(model, lambda x, t: -x @ covariance.inverse(), x0, law.log_prob(x0))

    R, variances = dmmc.Real(), torch.tensor([0.25, 1.0, 9.0])
    model = compiled(dmmc.Generator(R, -R.x, 2 * dmmc.Parameter("v", variances.numpy()), horizon=2), "score")
    law = Normal(0.0, variances.sqrt())
    x0 = law.sample((2000,))
    assert_tight(model.calibrate(x0), lambda x, t: -x / variances, x0, law.log_prob(x0).sum(1), slack=0.01)


@pytest.mark.parametrize(
    ("name", "predict", "calibrated"),
    [
        ("masking", "data", False),
        ("masking", "log_ratio", False),
        ("masking_short", "data", True),
        ("uniform_slow", "data", True),
        ("uniform", "potential", False),
        ("gidd", "data", False),
        ("dense", "data", False),
        ("dense", "log_ratio", True),
    ],
)
def test_it_is_tight_on_chains(name, predict, calibrated):
    if name == "dense":
        rates, E = np.random.default_rng(0).exponential(1.5, size=(6, 6)), dmmc.Finite(6)
        process, model = Steady(rates), compiled(dmmc.Generator(E, jump=dmmc.Table("Q", rates)[E.x, E.y]), predict)
    else:
        objective = "logistic" if predict == "potential" else "auto"
        process, model = CHAINS[name], CHAINS[name].compile(predict, objective=objective)
    data = SmallChain(process)
    model, x0 = model.calibrate(data.draw(20000)) if calibrated else model, data.draw(1000)
    bound = assert_tight(model, data.network(predict), x0, data.log_probability(x0), slack=0.01)
    wrong = model.nll(data.network(predict, blur=0.9), x0, draws=16, generator=seeded())
    assert wrong.mean() > bound.mean() + 0.5


@pytest.mark.parametrize("horizon", [15, 5])
def test_it_is_tight_on_counts_even_where_a_unit_may_outlive_the_horizon(horizon):
    """Poisson data stays Poisson as its units die."""
    model, law = compiled(processes.blackout(horizon)), Poisson(4.0)
    x0 = law.sample((2000, 2))

    def net(x, t):
        return (math.log(4) - t[:, None] - (x + 1).log())[..., None]

    # The samples lack the units that would be alive at the horizon, so they are Poisson with a smaller mean.
    samples = Poisson(4 * (1 - math.exp(-horizon)))
    assert_tight(model, net, x0.long(), samples.log_prob(x0).sum(1))


def tilted_walls():
    """A drift into one reflecting wall, and the stationary law, whose density is e^(3x) up to a factor."""
    x0 = (1 + torch.rand(2000, 1) * math.expm1(3)).log() / 3
    return dmmc.Generator(dmmc.Interval(0, 1), 1.5, 1), x0, lambda x, t: 3 * x.sum(1) - math.log(math.expm1(3) / 3)


def steady(generator, law):
    return generator, law.sample((2000,)), lambda x, t: law.log_prob(x)


def on_circle(decay, **terms):
    grid = (torch.arange(4096) + 0.5) / 4096
    x0 = grid[torch.multinomial(ripple(0)(grid, 0 * grid).exp(), 2000, replacement=True)]
    return dmmc.Generator(CIRCLE, **terms), x0, ripple(decay)


def cauchy():
    """The scale goes from 0.3 to the stationary 1."""
    R = dmmc.Real()

    def potential(x, t):
        return Cauchy(0.0, 1 - 0.7 * (-2 * t).exp()).log_prob(x)

    generator = dmmc.Generator(R, -2 * R.x, jump=2 / (sp.pi * (R.y - R.x) ** 2), horizon=3)
    return generator, Cauchy(0.0, 0.3).sample((2000,)), potential


CIRCLE = dmmc.Torus()
HOP = CIRCLE.y - CIRCLE.x
WITHOUT_A_GAUSSIAN_LAW = {
    "square_root": lambda: steady(processes.cox_ingersoll_ross(), Gamma(3.0, 3.0)),
    "jacobi": lambda: steady(processes.jacobi(3, 4), Beta(3.0, 4.0)),
    "wright_fisher": lambda: steady(processes.wright_fisher(), Dirichlet(torch.full((3,), 2.0), validate_args=False)),
    "walls": tilted_walls,
    "circle": lambda: on_circle(0.1 * 2 * math.pi**2, diffusion=0.1),
    "one_way_hops": lambda: on_circle(
        6 * (1 - 1 / (1 + 2j * math.pi / 5)), jump=30 * sp.Heaviside(HOP) * sp.exp(-5 * HOP), reference=Uniform(0, 1)
    ),
    "cauchy": cauchy,
}


@pytest.mark.parametrize("name", WITHOUT_A_GAUSSIAN_LAW)
def test_it_is_tight_without_a_gaussian_law(name):
    generator, x0, potential = WITHOUT_A_GAUSSIAN_LAW[name]()
    model = dmmc.compile(generator, backend="numba" if name == "walls" else "torch").calibrate(x0)
    net = potential if model.predict == "potential" else score_of(potential)
    # Between walls the simulation is itself off by up to 0.4 nats. With no term on the walls the error is 4.5.
    slack = 0.4 if name == "walls" else 0.01
    bound = assert_tight(model, net, x0, potential(x0, torch.zeros(len(x0))), slack)
    assert bound.reference_is_fitted == (name in ("wright_fisher", "walls", "cauchy"))


@pytest.mark.parametrize("process", [processes.masking, processes.uniform])
def test_projected_logits_give_the_same_bound(process):
    model, x0 = compiled(process(5)), torch.randint(4, (3, 6))
    table, weight = torch.randn(5, 3), torch.randn(5, 3)
    nets = (lambda x, t: table[x] @ weight.T, lambda x, t: dmmc.Projected(table[x], weight))
    plain, projected = (model.nll(net, x0, draws=4, generator=seeded()) for net in nets)
    assert projected.tolist() == pytest.approx(plain.tolist(), rel=1e-4)


def test_a_product_adds_up_its_parts():
    hops = dmmc.Generator(CIRCLE, jump=8 * sp.exp(-(HOP**2) / 0.08), reference=Uniform(0, 1))
    parts = {"image": processes.variance_preserving(), "label": processes.masking(5), "angle": hops}
    model = compiled(dmmc.Product(**parts), {"image": "score"})
    x0 = {"image": torch.randn(1000, 2), "label": torch.randint(4, (1000, 3)), "angle": torch.rand(1000)}

    def net(x, t, scale):
        return {"image": -scale * x["image"], "label": flat_logits(x["label"], t), "angle": 0 * x["angle"]}

    bound = model.nll(net, x0, draws=16, net_kwargs={"scale": 1.0})
    assert_mean(bound, 3 * math.log(4) - Normal(0.0, 1.0).log_prob(x0["image"]).sum(1))
    assert bound.bits_per_dim == pytest.approx(bound.mean().item() / 6 / math.log(2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_standard_error_is_the_spread_of_repeats(device):
    model, x0 = dmmc.compile(processes.variance_preserving(), "score"), torch.full((1000, 1), 0.5, device=device)
    bound = model.nll(lambda x, t: -x, x0, draws=16)
    assert bound.standard_error.square().mean().sqrt().item() == pytest.approx(bound.std().item(), rel=0.15)
    assert_mean(bound.cpu(), 0.125 + math.log(2 * math.pi) / 2)


def test_the_result_is_a_tensor_that_depends_on_its_own_generator_alone():
    model, x0 = compiled(processes.variance_preserving()), torch.randn(3, 2)
    net, state = torch.nn.Linear(2, 2), torch.get_rng_state()

    def bound_of(rows):
        return model.nll(lambda x, t: net(x), x0[rows], draws=4, generator=[seeded(i) for i in rows])

    bound = bound_of([0, 1, 2])
    assert torch.equal(state, torch.get_rng_state())
    assert bound[1].item() == pytest.approx(bound_of([1]).item(), rel=1e-4)
    assert not bound.requires_grad and type(bound + 1) is torch.Tensor
    for copied in (copy.deepcopy(bound), pickle.loads(pickle.dumps(bound))):
        assert torch.equal(copied, bound) and copied.perplexity == bound.perplexity


def test_the_manual_runs(capsys):
    names = run("docs/likelihood.md")
    assert_mean(names["bound"] + names["exact"], 0)
    assert names["density"].tolist() == pytest.approx(names["exact"][:4].tolist(), abs=1e-3)
    assert "upper bound" in capsys.readouterr().out


def test_refusals_name_their_cause():
    model, x0 = compiled(processes.variance_preserving()), torch.randn(4, 2)
    P = dmmc.Positive()
    pole = dmmc.Generator(P, 0.25 - P.x**2, P.x, reference=Gamma(0.5, 1.0))
    narrow = compiled(dmmc.Generator(dmmc.Real(), diffusion=100, reference=Uniform(-1, 1)))
    for message, call in {
        "draws must be": lambda: model.nll(lambda x, t: x, x0, draws=0),
        "is NaN": lambda: model.nll(lambda x, t: x * math.nan, x0, draws=2),
        "must be finite": lambda: model.nll(lambda x, t: x, x0 / 0, draws=2),
        "net must be a callable": lambda: model.nll(x0, x0),
        "never draws": lambda: narrow.nll(lambda x, t: x, x0, draws=2),
        "calibrate": lambda: compiled(processes.geometric_brownian(2)).nll(lambda x, t: x, x0.exp()),
        "infinite on a wall": lambda: compiled(pole).nll(lambda x, t: x, x0.exp(), draws=1),
        "x0 is 7": lambda: compiled(processes.masking(5)).nll(flat_logits, [[7]]),
    }.items():
        with pytest.raises(dmmc.Error, match=message):
            call()
