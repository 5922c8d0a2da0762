"""What is stored as plain data comes back the same."""

import io
import json
import math
import zipfile

import numpy as np
import pytest
import torch
from torch import distributions as D

import dmmc
from dmmc.ir.nodes import ROW, Level
from dmmc.ir.program import Site
from dmmc.runtime import archive, seeds

COVARIANCE = torch.tensor([[2.0, 0.3], [0.3, 1.0]], dtype=torch.float64)
LAWS = [
    D.Normal(torch.nn.Parameter(torch.ones(())), 2.0),
    D.LogNormal(0.0, 0.5),
    D.Beta(2.0, 3.0),
    D.StudentT(3.0, 1.0, 2.0),
    D.VonMises(0.0, 1.0),
    D.Gumbel(0.0, 1.0),
    D.Dirichlet(torch.ones(3)),
    D.Poisson(3.0),
    D.Binomial(7, logits=torch.tensor(0.3)),
    D.Categorical(torch.tensor([0.0, 1.0, 2.0])),
    D.Categorical(logits=torch.tensor([-math.inf, 1.0, 2.0])),
    D.MultivariateNormal(COVARIANCE[0], COVARIANCE),
    D.MultivariateNormal(COVARIANCE[0], precision_matrix=COVARIANCE),
    D.Independent(D.Uniform(torch.zeros(2, dtype=torch.bfloat16), 2.0), 1),
    D.Gamma(2.0, 1.0).expand([2]),
    D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Normal(torch.tensor([-2.0, 2.0]), 0.5)),
    D.TransformedDistribution(D.Uniform(0.0, 1.0), [D.SigmoidTransform().inv, D.AffineTransform(1, 2)]),
]


def restored(value):
    return archive.loads(archive.dumps(value))


@pytest.mark.parametrize("law", LAWS, ids=lambda law: type(law).__name__)
def test_a_law_draws_the_same_numbers(law):
    own, copied = (seeds.sample_from(each, (500,), torch.tensor(1)) for each in (law, restored(law)))
    assert own.dtype == copied.dtype
    assert torch.equal(own, copied)


def test_a_law_that_would_come_back_as_another_is_refused():
    class Normal(D.Normal):
        pass

    changed = D.MultivariateNormal(COVARIANCE[0], COVARIANCE)
    changed.covariance_matrix = 2 * COVARIANCE
    for law, cause in ((Normal(0.0, 1.0), "none of your code"), (changed, "changed after")):
        with pytest.raises(dmmc.Error, match=cause):
            archive.dumps(law)


def test_plain_values_keep_their_types_and_digits():
    value = {1: (0.1 + 0.2, -math.inf, -0.0, 1.0, 1, True, None), "β\ud800": [b"\0", Level.ROW, Site("Real()", d=2)]}
    assert ascii(restored(value)) == ascii(value)
    array = np.arange(6).reshape(2, 3).T
    assert (restored(array).dtype, restored(array).tolist()) == (array.dtype, array.tolist())


def test_a_deep_graph_comes_back_as_the_same_nodes():
    node = ROW
    for number in range(3000):
        node = node + (number + 1)
    assert restored(node) is node


def test_a_later_format_is_refused():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as later:
        later.writestr("table.json", json.dumps({"format": 2}))
    with pytest.raises(dmmc.Error, match="format 2"):
        archive.loads(stream.getvalue())
