"""Gradients that a model stops or computes itself, against eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import popxl
from popxl import ops
from popxl.errors import CoreError, GradientError
from tests.building import kinds, refused
from tests.importers.torch.oracle import Net, assert_same, both_ways, results_and_gradients, run

X = torch.tensor([1.5, -2.0, 0.5])


def clipped_activation(m, x):
    h = m.w * x
    with torch.no_grad():
        h.clamp_(-1, 1)
        h[1:].mul_(m.v[1:])
    return h * h


def clipped_weight(m, x):
    with torch.no_grad():
        m.w.clamp_(-1, 1)
    m.v.data.mul_(2)
    return m.w * m.v * x


def no_grad_in_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        with torch.no_grad():
            target = m.w * x
        return target * m.w


def grad_in_no_grad(m, x):
    with torch.no_grad():
        same, view = m.w.float(), m.v.view(3)
        with torch.enable_grad():
            kept = m.v * x
        lost = kept * 2
    return same * view * x + kept * lost


def inference_mode(m, x):
    with torch.inference_mode():
        target = m.w * x
    return m.w * target.clone()


def detached_in_place(m, x):
    target = m.w * x
    before = target + m.v
    target.detach_()
    return before + m.w * target


def written_through_detach(m, x):
    h = m.w * x
    early = h[:2]
    h.detach().round_()
    return h * m.w, early * m.v[:2]


def gradient_added_to_detached(m, x):
    h = m.w + x
    alias, other = h.detach(), h.detach()
    alias[:2] += m.v[:2]
    return h * 2, alias * 3, other * m.w


def swapped_data(m, x):
    old = m.w.data
    m.w.data = old.sign()
    y = m.w * x
    m.w.data = old
    return y + m.w


def frozen_for_a_while(m, x):
    m.w.requires_grad_(False)
    h = m.w * m.v * x
    m.w.requires_grad = True
    return h + m.w


def filled_under_no_grad(m, x):
    h = m.w * x
    with torch.no_grad():
        h[0] = m.v[0]
        torch.add(x[1:], 1, out=h[1:])
    return h * m.v


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -g * ctx.factor, None


class Several(torch.autograd.Function):
    """Not the true gradient, so that using `forward` would show."""

    @staticmethod
    def forward(a, b, unused):
        return (a * b).exp(), a.argmax(), a.round(), b * 2

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.mark_non_differentiable(outputs[2])
        ctx.save_for_backward(inputs[0], outputs[0], inputs[2])

    @staticmethod
    @once_differentiable
    def backward(ctx, g, _, __, h):
        a, y, unused = ctx.saved_tensors
        g = g.clone()
        g[a < 0] = 0
        return g * y * unused, h * a, None


class Dirty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.sign_()

    @staticmethod
    def backward(ctx, g):
        return g * 3


def dirty(m, x):
    h = m.w * x
    Dirty.apply(h)
    return h * m.v


def tensor_hooks(m, x):
    h = m.w * x
    early, mask = h * 3 + m.v, h > 0
    h.register_hook(lambda g: g + 1)
    h.register_hook(lambda g: g * mask)
    h.register_hook(lambda g: None)
    h.register_hook(lambda g: g * 100).remove()
    return early + h.relu_()


def hook_after_write(m, x):
    h = m.w * x
    h[0] = m.v[0]
    h.register_hook(lambda g: -2 * g)
    return h * x


def hook_on_the_same_tensor(m, x):
    h = m.w * x
    early = h * 3
    F.dropout(h, training=False).float().register_hook(torch.neg)
    return early + h * m.v


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, g):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(x.sigmoid(), x, g)[0]


def gradient_in_forward(m, x):
    h = m.w * x
    return torch.autograd.grad((h * m.v).tanh().sum(), h, create_graph=True)[0]


def held_elsewhere():
    module = Net(lambda m, x: m.held[0] * x + m.held[1])
    module.held = [module.w, module.v[1:2]]
    return module


def branches(m, x):
    def stopped(t):
        with torch.no_grad():
            scale = t * m.v
        return Reversal.apply(t, 2.0) * scale * m.v

    cond = torch.cond if torch.compiler.is_exporting() else lambda c, f, g, args: (f if c else g)(*args)
    return [cond(x[i] > 0, stopped, lambda t: t.sin() * m.v, (m.w * x,)) for i in (0, 1)]


def layered(register, layer=None):
    def build():
        module = Net(lambda m, x: m.layer(m.w * x) * m.v, layer=layer() if layer else nn.Linear(3, 3))
        register(module)
        return module

    return build


FUNCTIONS = [
    clipped_activation,
    clipped_weight,
    no_grad_in_autocast,
    grad_in_no_grad,
    inference_mode,
    detached_in_place,
    written_through_detach,
    gradient_added_to_detached,
    swapped_data,
    frozen_for_a_while,
    filled_under_no_grad,
    dirty,
    tensor_hooks,
    hook_after_write,
    hook_on_the_same_tensor,
    gradient_in_forward,
    branches,
]
reverse = Reversal.apply
CASES = {f.__name__: lambda f=f: Net(f) for f in FUNCTIONS} | {
    "reversal": lambda: Net(lambda m, x: reverse(m.w * x, 0.5) * m.v),
    "surrogate": lambda: Net(lambda m, x: Surrogate.apply(m.w * x)),
    "vmap": lambda: Net(lambda m, x: torch.vmap(lambda a, b: a * b.detach().sin())(m.w, m.v)),
    "weights in a list": held_elsewhere,
    "several": lambda: Net(lambda m, x: Several.apply(m.w, x * 1, m.v)),
    "reentrant": lambda: Net(lambda m, x: checkpoint(lambda t: t.tanh() * m.v, m.w * x, use_reentrant=True)),
    "checkpoint": lambda: Net(
        lambda m, x: checkpoint(lambda t: reverse(t, 2) * m.v, m.w, use_reentrant=False)
    ),
    "saturated": lambda: Net(lambda m, x: F.binary_cross_entropy((m.w * x * 40).sigmoid(), (x > 0).float())),
    "bounds": lambda: Net(
        lambda m, x: (m.w.clamp(0.3, 2.6), m.v.clamp(m.v.detach(), m.w), F.hardtanh(m.w, 0.3))
    ),
    "zeroth power": lambda: Net(lambda m, x: ((m.w - m.w.detach()) ** 0, (m.v * 0) ** (x * 0))),
    "weight hook": layered(lambda m: m.layer.weight.register_hook(lambda g: g * torch.eye(3))),
    "module hook": layered(lambda m: m.layer.register_full_backward_hook(lambda _, i, o: (i[0] + o[0] * 5,))),
    "module pre-hook": layered(lambda m: m.layer.register_full_backward_pre_hook(lambda _, o: (o[0].abs(),))),
    "observer": layered(lambda m: m.layer.register_backward_hook(lambda *_: None)),
    "guided": layered(
        lambda m: m.layer.register_backward_hook(lambda _, i, o: (i[0].clamp(min=0),)), lambda: nn.ReLU(True)
    ),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_eager_pytorch(name):
    module, reference = CASES[name](), CASES[name]()  # a deep copy would lose the weights' hooks
    reference.load_state_dict(module.state_dict())
    assert_same(*both_ways(module, (X,), reference=reference)[1:])


def test_a_hooked_weight_stays_on_the_ipu_that_uses_it():
    def build():
        module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        module[1].weight.register_hook(torch.neg)
        return module

    module, reference = build(), build()
    reference.load_state_dict(module.state_dict())
    model, found, expected = both_ways(module, (X,), reference=reference, ipus={"1": 1})
    assert_same(found, expected)
    assert model.ipus["1.weight"] == 1 and kinds(model.graph).count("ipu_copy") == 1


def test_backward_code_sees_the_numbers_that_forward_drew_and_draws_its_own():
    def noisy(m, x):
        h = m.w * x
        mask = torch.rand_like(h)
        h.register_hook(lambda g: g * mask)
        m.v.register_hook(lambda g: torch.rand_like(g))
        return h + m.v, mask

    model = popxl.from_torch(Net(noisy), X)
    with model.ir.main_graph:
        found = run(results_and_gradients(model, model.call_with_info(X), {"output.0": torch.ones(3)}))
    assert found["d w"] == pytest.approx(found["output.1"] * X.numpy())
    assert len({*found["d v"], *found["output.1"]}) == 6


def test_a_second_derivative_goes_through_pytorchs_backward():
    module = Net(lambda m, x: F.mish(m.w * x).sum() + F.softshrink(m.w).pow(4).sum())
    (first,) = torch.autograd.grad(module(X), module.w, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), module.w)
    model = popxl.from_torch(module, X)
    info = popxl.transforms.autodiff(model.graph, grads_required=[model.weight_inputs["w"]])

    def slope(w, v):
        site = model.call_with_info(X, weights={"w": w, "v": v})
        return ops.sum(ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))[0])

    with model.ir.main_graph:
        graph = model.ir.create_graph(slope, *model.variables().values())
        outer = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        site = ops.call_with_info(graph, *model.variables().values())
        (found,) = ops.call(outer.graph, 1.0, inputs_dict=outer.inputs_dict(site))
        assert_same(run({"w": found}), {"w": second.numpy()})


def hooked(hook):
    def function(m, x):
        h = m.w * x
        hook(m, h)
        return h

    return Net(function, seen=torch.zeros(3))


@pytest.mark.parametrize(
    ("hook", "match"),
    [
        (lambda m, h: h.register_hook(lambda g: g if g.sum() > 0 else -g), "depends on a tensor's values"),
        (lambda m, h: h.register_hook(lambda g: torch.special.airy_ai(g)), "airy_ai"),
        (lambda m, h: h.register_hook(lambda g: m.seen.add_(g)), "writes to a tensor from outside"),
        (lambda m, h: h.register_hook(lambda g: setattr(m, "seen", g)), "assigns to seen"),
        (lambda m, h: h.grad_fn.register_hook(print), "Register it on the tensor"),
        (lambda m, h: m.w.register_post_accumulate_grad_hook(print), "Use register_hook"),
    ],
)
def test_backward_code_that_cannot_be_imported_stops_only_training(hook, match):
    model = popxl.from_torch(hooked(hook), X)
    assert not model.updated
    with refused(GradientError, match):
        popxl.transforms.autodiff(model.graph, grads_required=list(model.trainable().values()))
    with model.ir.main_graph:
        assert run({"y": model(X)})["y"] == pytest.approx((model.module.w * X).tolist())


def test_a_branch_draws_random_numbers():
    model = popxl.from_torch(Net(lambda m, x: torch.cond(x[0] > 0, torch.rand_like, torch.neg, (x,))), X)
    with model.ir.main_graph, popxl.in_sequence():
        found = run({"first": model(X), "second": model(X), "other": model(-X)})
    assert len({*found["first"], *found["second"]}) == 6 and found["other"].tolist() == X.tolist()


def test_a_branch_that_writes_outside_itself_is_refused():
    module = Net(lambda m, x: torch.cond(x[0] > 0, lambda: m.seen.add_(1) * 1, lambda: x * 2), seen=X.clone())
    with refused(CoreError, "writes to a tensor from outside"):
        popxl.from_torch(module, X)
