import numpy as np
import pytest

import popxl
from tests.building import kinds
from tests.importers.onnx.running import check_against_onnxruntime, normal, parse

NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "eps": 1e-3,
    "root2": 2**0.5,
    "inverse": 0.5**0.5,
    "c": 0.044715,
    "k": (2 / np.pi) ** 0.5,
    "near": 1.414,
}
FEEDS = {"x": normal(4, 4, 4) * 2}

CENTRE = "m = ReduceMean<axes = [-1]>(x)  d = Sub(x, m) "
SPREAD = "v = ReduceMean<axes = [-1]>(s)  e = Add(v, eps)  r = Sqrt(e) "
LAYER_NORM = f"{CENTRE} s = Pow(d, two) {SPREAD} n = Div(d, r)  g = Mul(n, w)  y = Add(g, b)"
GELU = "a = Div(x, root2)  e = Erf(a)  p = Add(e, one)  m = Mul(x, p)  y = Mul(m, half)"


def imported(nodes, outputs="float[?, ?, ?] y"):
    arrays = {name: np.float32(value) for name, value in NUMBERS.items()}
    proto = parse(
        f"g (float[4, 4, 4] x) => ({outputs}) {{ {nodes} }}",
        13,
        w=normal(4),
        b=normal(4, seed=1),
        column=normal(4, 1),
        **arrays,
    )
    return check_against_onnxruntime(proto, FEEDS), proto


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [
        (LAYER_NORM, "layer_norm"),
        (
            f"{CENTRE} d2 = Sub(x, m)  s = Mul(d2, d2) {SPREAD} n = Div(d, r)  g = Mul(w, n)  y = Add(b, g)",
            "layer_norm",
        ),
        (f"s = Pow(x, two) {SPREAD} i = Div(one, r)  n = Mul(x, i)  y = Mul(w, n)", "rms_norm"),
        (f"s = Mul(x, x) {SPREAD} i = Reciprocal(r)  n = Mul(i, x)  y = Mul(n, w)", "rms_norm"),
        (GELU, "geluerf"),
        ("h = Mul(x, half)  a = Mul(x, inverse)  e = Erf(a)  p = Add(one, e)  y = Mul(h, p)", "geluerf"),
        (
            "h = Mul(x, half)  q = Pow(x, three)  u = Mul(q, c)  s = Add(x, u)  a = Mul(s, k)  t = Tanh(a)  "
            "p = Add(t, one)  y = Mul(h, p)",
            "gelu",
        ),
        (
            "u = Mul(x, c)  q = Mul(u, x)  s = Add(q, one)  z = Mul(x, k)  a = Mul(z, s)  t = Tanh(a)  "
            "p = Add(t, one)  h = Mul(p, half)  y = Mul(x, h)",
            "gelu",
        ),
        ("s = Sigmoid(x)  y = Mul(s, x)", "swish"),
    ],
)
def test_a_pattern_becomes_one_op(nodes, kind):
    model, proto = imported(nodes)
    assert [each for each in kinds(model.graph) if each != "reshape"] == [kind]
    assert model.graph.outputs[0].name == "y"
    assert kind not in kinds(popxl.from_onnx(proto, fuse=False).graph)


@pytest.mark.parametrize(
    "nodes",
    [
        LAYER_NORM.replace("[-1]", "[1]"),
        LAYER_NORM.replace("[-1]", "[-1], keepdims = 0"),
        LAYER_NORM.replace("Mul(n, w)", "Mul(n, column)"),
        LAYER_NORM.replace("Div(d, r)", "Div(x, r)"),
        LAYER_NORM.replace("Div(d, r)", "Div(r, d)"),
        GELU.replace("root2", "near"),
        GELU.replace("Add(e, one)", "Add(e, two)"),
        GELU.replace("Mul(x, p)", "Mul(a, p)"),
    ],
)
def test_a_near_miss_is_left_alone(nodes):
    assert not {"layer_norm", "rms_norm", "geluerf"} & set(kinds(imported(nodes)[0].graph))


def test_a_step_that_is_read_elsewhere_stays():
    model, _ = imported(LAYER_NORM, "float[?, ?, ?] y, float[?, ?, ?] d")
    assert [each for each in kinds(model.graph) if each != "reshape"] == ["mean", "sub", "layer_norm"]


def test_a_norm_with_no_bias_and_a_pattern_on_the_result_of_another():
    assert "layer_norm" in kinds(imported(LAYER_NORM.replace("Add(g, b)", "Identity(g)"))[0].graph)
    model, _ = imported(GELU.replace("y =", "z =") + "  s = Sigmoid(z)  y = Mul(z, s)")
    assert kinds(model.graph) == ["geluerf", "swish"]
