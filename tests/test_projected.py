"""`Projected` gives what the logits that it stands for give, from only the rows that matter."""

import contextlib
import functools
from dataclasses import replace

import pytest
import sympy as sp
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import dmmc
from dmmc import Projected, t
from dmmc.ir import functions as fn
from dmmc.ir.kernel import Kernel, Output
from dmmc.ir.nodes import COLUMN, ROW, Buffer, Level, column_sum, uniform
from dmmc.ir.ops import Kind
from dmmc.runtime import logits
from dmmc.runtime.launch import Launcher
from dmmc.runtime.selection import launch_rows

STATES, WIDTH, SHAPE = 11, 4, (3, 2, 5)
MASK = STATES - 1
TIMES = torch.tensor([0.3, 0.6, 0.9], dtype=torch.float64)


def ring():
    E = dmmc.Finite(STATES)
    return dmmc.Generator(E, jump=20 * sp.exp(-((E.x - E.y) ** 2) / 8) * (1 + t))


PROCESSES = {
    "masking": lambda: dmmc.processes.masking(STATES),
    "uniform": lambda: dmmc.processes.uniform(STATES),
    "dense": ring,
    "counts": dmmc.processes.blackout,
}
CASES = [(name, predict) for name in ("masking", "uniform", "dense") for predict in ("data", "log_ratio")]
CASES.append(("counts", "log_ratio"))


@functools.cache
def compiled(name, predict="data", backend="torch"):
    return dmmc.compile(PROCESSES[name](), predict, backend=backend).eval()


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(logits._CHUNK_ENTRIES, "cpu", 7 * STATES)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def layer(model, dtype=torch.float64, shape=SHAPE, device="cpu"):
    """Hidden states, which are not contiguous, a weight and a bias."""
    columns = len(model.site.moves) or STATES
    tensors = torch.randn(WIDTH, *shape).movedim(0, -1), torch.randn(columns, WIDTH) / 2, torch.randn(columns) / 2
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def with_gradients(loss, tensors, upstream):
    return [loss, *torch.autograd.grad(loss, tensors, upstream.to(loss))]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "predict"), CASES)
def test_loss_and_gradients_are_those_of_the_full_logits(name, predict, reduction):
    model = compiled(name, predict)
    tensors, x0, mask = layer(model), torch.randint(MASK, SHAPE), torch.rand(SHAPE) < 0.8
    upstream = torch.randn(SHAPE if reduction == "none" else ())

    def results(head):
        options = {"mask": mask, "weight": lambda t: 1 + t, "reduction": reduction, "generator": seeded()}
        return with_gradients(model.loss(lambda x, t: head(*tensors), x0, **options), tensors, upstream)

    found = results(Projected)
    torch.testing.assert_close(found, results(F.linear))
    assert all(value.abs().sum() > 0 for value in found)


def test_masked_loss_is_a_cross_entropy_and_steps_agree_on_every_back_end(target):
    model, device = compiled("masking", backend=target.backend), target.device
    tensors, x0 = layer(model, torch.float32, device=device), torch.randint(MASK, SHAPE, device=device)
    xt, times = x0.masked_fill(torch.rand(SHAPE, device=device) < 0.5, MASK), TIMES.to(device)
    surprise = F.cross_entropy(F.linear(*tensors)[..., :MASK].movedim(-1, 1), x0, reduction="none")
    wanted = (surprise * (xt == MASK) / times.float()[:, None, None]).mean()
    found = model.loss(lambda x, t: Projected(*tensors), x0, t=times, xt=xt)
    torch.testing.assert_close(*(with_gradients(loss, tensors, torch.ones(())) for loss in (found, wanted)))

    steps = [model.step(head(*tensors), xt, times, times / 3, generator=seeded()) for head in (Projected, F.linear)]
    assert torch.equal(*steps) and (steps[0] != xt).any()


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize(("name", "predict"), CASES)
def test_a_step_draws_the_tokens_that_the_full_logits_give(name, predict, per_sample):
    model = compiled(name, predict)
    tensors, mask = layer(model), torch.rand(SHAPE) < 0.8
    now = TIMES if per_sample else 0.8
    xt = model.corrupt(torch.randint(MASK, SHAPE), now)

    def step(head):
        generator = [seeded(i) for i in range(3)] if per_sample else seeded()
        return model.step(head(*tensors), xt, now, now / 4, mask=mask, generator=generator)

    xs = step(Projected)
    assert torch.equal(xs, step(F.linear)) and (xs != xt).any()


@pytest.mark.parametrize("name", ["masking", "dense"])
def test_integrand_and_its_second_derivatives(name):
    model = compiled(name)
    x0 = torch.randint(MASK, SHAPE)
    xt, (_, table, bias) = model.corrupt(x0, TIMES), layer(model)

    def results(head):
        values = model.integrand(head(table[xt].tanh(), table, bias), x0, xt, TIMES)
        slopes = torch.autograd.grad(values.square().sum(), (table, bias), create_graph=True)
        return [values, *slopes, *torch.autograd.grad(sum(s.square().sum() for s in slopes), (table, bias))]

    torch.testing.assert_close(results(Projected), results(F.linear))


class Tied(torch.nn.Module):
    def __init__(self, head=Projected):
        super().__init__()
        self.table, self.head = torch.nn.Parameter(torch.randn(STATES, WIDTH, generator=seeded())), head

    def forward(self, x, t):
        states = self.table[x]
        return self.head((states + states.roll(1, -2)).tanh(), self.table)


def test_a_product_trains_and_samples_with_tied_embeddings():
    model = dmmc.compile(dmmc.Product(a=PROCESSES["masking"](), b=PROCESSES["uniform"]()), backend="torch").eval()
    x0 = {"a": torch.randint(MASK, SHAPE), "b": torch.randint(MASK, (3, 4))}

    def results(part):
        def net(x, t):
            return {name: part(value, t) for name, value in x.items()}

        model.loss(net, x0, generator=seeded()).backward()
        return part.table.grad, model.sample(net, {"a": SHAPE, "b": (3, 4)}, steps=4, generator=seeded())

    torch.testing.assert_close(results(Tied()), results(Tied(F.linear)))


def test_a_training_engine_can_find_and_replace_its_tensors():
    with torch.autocast("cpu", torch.bfloat16):
        out = Projected(hidden := torch.randn(2, WIDTH), weight := torch.randn(STATES, WIDTH))
    halved = tree_map_only(torch.Tensor, lambda tensor: tensor / 2, {"tokens": out})["tokens"]
    assert torch.equal(halved.whole(), F.linear(hidden.bfloat16(), weight.bfloat16()) / 4)


def test_a_learned_weight_and_a_second_backward_pass_get_their_gradients():
    model, x0, power = compiled("masking"), torch.randint(MASK, SHAPE), torch.tensor(2.0, requires_grad=True)
    tensors = layer(model)

    def results(head):
        learned = model.loss(lambda x, t: head(*tensors), x0, weight=lambda t: t**power, generator=seeded())
        plain = model.loss(lambda x, t: head(*tensors), x0, generator=seeded())
        twice = [torch.autograd.grad(scale * plain, tensors, retain_graph=True) for scale in (3, 5)]
        return torch.autograd.grad(learned, [power, *tensors]), twice

    torch.testing.assert_close(results(Projected), results(F.linear))


@pytest.mark.parametrize(("dtype", "weight", "scale"), [(torch.bfloat16, 1.0, 1.0), (torch.float16, 1e-7, 2.0**24)])
def test_autocast_keeps_float32_gradients_that_a_loss_scale_protects(dtype, weight, scale):
    model, x0 = compiled("masking"), torch.randint(MASK, SHAPE)
    tensors = layer(model, torch.float32)

    def results(head, context):
        with context:
            out = head(*tensors)
        loss = model.loss(lambda x, t: out, x0, t=TIMES, weight=lambda t: weight, generator=seeded())
        return out.dtype, with_gradients(scale * loss, tensors, torch.ones(()))

    used, found = results(Projected, torch.autocast("cpu", dtype))
    assert used == dtype
    for ours, exact in zip(found, results(F.linear, contextlib.nullcontext())[1], strict=True):
        assert ours.dtype == torch.float32 and (ours - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize(("frozen", "products"), [(False, 3), (True, 2)])
def test_only_masked_rows_are_multiplied(frozen, products):
    model, x0 = compiled("masking"), torch.randint(MASK, SHAPE)
    (hidden, weight, _), xt = layer(model), model.corrupt(x0, 0.5)
    out, per_row = Projected(hidden, weight.requires_grad_(not frozen)), 2 * WIDTH * STATES
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **options: 2 * left.numel() * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model.loss(lambda x, t: out, x0, t=0.5, xt=xt).backward()
    assert counter.get_total_flops() == products * per_row * (xt == MASK).sum()
    with FlopCounterMode(display=False) as counter:
        xs = model.step(out, xt, 0.5, 0.3)
    assert counter.get_total_flops() == per_row * (xs != xt).sum()


class Largest(TorchDispatchMode):
    """The most rows of logits in any tensor that is made."""

    rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-1:] == (STATES,):
            self.rows = max(self.rows, result.numel() // STATES)
        return result


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_full_logits_never_exist(reduction):
    model, x0 = compiled("uniform"), torch.randint(MASK, SHAPE)
    out = Projected(*layer(model))
    with Largest() as largest:
        model.loss(lambda x, t: out, x0, reduction=reduction).sum().backward()
        model.step(out, x0, 1.0, 0.0)
    assert 1 < largest.rows <= 7


@pytest.mark.parametrize("name", ["masking", "dense"])
@pytest.mark.parametrize("shape", [SHAPE, (0, 5)])
def test_with_no_row_to_score_the_gradients_are_zero(name, shape):
    model, x0 = compiled(name), torch.randint(MASK, shape)
    tensors = layer(model, shape=shape)
    loss = model.loss(lambda x, t: Projected(*tensors), x0, mask=False)
    assert not any(value.any() for value in with_gradients(loss, tensors, torch.ones(())))
    assert torch.equal(model.step(Projected(*tensors), x0, 0.5, 0.4, mask=False), x0)


@pytest.mark.parametrize("name", ["masking", "dense"])
def test_a_fault_is_named_by_its_index_in_the_data(name):
    model, x0 = compiled(name), torch.randint(MASK, SHAPE)
    hidden, weight, bias = (tensor.detach() for tensor in layer(model))
    x0[2, 1, 3], hidden[1, 1, 4] = 99, torch.nan
    with pytest.raises(dmmc.Error, match=r"x0 is 99 at index \[2, 1, 3\]"):
        model.integrand(Projected(hidden, weight, bias), x0, torch.full(SHAPE, MASK), 0.5)
    errors = []
    for head in (Projected, F.linear):
        with pytest.raises(dmmc.Error, match="not usable") as error:
            model.step(head(hidden, weight, bias), torch.full(SHAPE, MASK), 0.5, 0.0)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_any_kernel_runs_on_its_active_rows_with_several_logits():
    first, second = (Buffer(name, Kind.FLOAT, Level.ROW, STATES)[COLUMN] for name in ("out", "other"))
    kept, pace = Buffer("kept", Kind.FLOAT, Level.ROW, 2)[1], Buffer("pace", Kind.FLOAT, Level.SAMPLE)[0]
    value = pace * column_sum(first * fn.exp(second)) + uniform(3) + ROW
    outputs = (
        Output(Buffer("values", Kind.FLOAT, Level.ROW), (value,), (kept,)),
        Output(Buffer("total", Kind.FLOAT, Level.CONSTANT), (value,)),
        Output(Buffer("gaps", Kind.FLOAT, Level.ROW, STATES), (first - second,)),
    )
    kernel = Kernel("mixed", "A test.", outputs, (), uniform(0) < pace, STATES, wide_rows=True)
    model = compiled("masking")
    launcher = Launcher(replace(model.program, kernels={"mixed": kernel}), "torch")
    out = Projected(*layer(model))
    lazy = {"out": out, "other": logits.Mapped(torch.sub, out, torch.randn(out.shape))}
    given = {"kept": torch.randn(*SHAPE, 2), "pace": TIMES, "seed": torch.tensor(5)}
    layouts = {name: (size, torch.float64) for name, size in (("values", SHAPE), ("total", ()), ("gaps", out.shape))}
    with torch.no_grad():
        whole = {name: value.whole() for name, value in lazy.items()}
        found = launch_rows(launcher, "mixed", SHAPE, out.device, given | lazy, layouts)
        torch.testing.assert_close(found, launcher("mixed", SHAPE, out.device, given | whole, layouts))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 4), torch.nn.Linear(4, STATES)), "head.weight"),
        ((torch.ones(2, 4).long(), torch.ones(STATES, 4)), "hidden must be a float tensor"),
        ((torch.ones(2, 4), torch.ones(4, STATES)), "weight.T"),
        ((torch.ones(2, 4), torch.ones(STATES, 4), torch.ones(4)), "one per state"),
        ((torch.ones(2, 4), torch.ones(STATES + 1, 4)), r"must have shape \[2, 11\]"),
    ],
)
def test_a_malformed_projection_is_refused(arguments, message):
    with pytest.raises(dmmc.Error, match=message):
        compiled("masking").step(Projected(*arguments), [MASK, 0], 0.5, 0.4)
