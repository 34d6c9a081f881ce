import pytest

import popxl
import popxl_addons as addons
from popxl.errors import GradientError
from tests.building import spec, values


class Product(addons.Module):
    """Its gradients are ten times the true ones, which shows whose were used."""

    def build(self, x):
        w = self.add_variable_input("w", lambda: 3.0)
        self.aux["x"], self.aux["w"], self.aux["gain"] = x, w, 10
        return x * w

    def build_grad(self, dy):
        dx = dy * self.aux["w"] * self.aux["gain"]
        self.var_grad["w"] = dy * self.aux["x"] * 10
        return dx


class Parent(addons.Module):
    def build(self, x, **options):
        (y,) = self.call_module(Product(), **{"name": "product", **options})(x)
        return y + x


def gradients(factories, graph, gradient, x=2.0):
    site = graph.bind(factories.init()).call_with_info(x)
    return values(*gradient.call(1.0, args=gradient.grad_graph_info.inputs_dict(site)))


def test_build_grad_makes_a_graph_with_the_usual_info(ir):
    factories, graph = Product().create_graph(spec())
    gradient = graph.autodiff()
    x, w = graph.graph.inputs
    assert graph.graph.outputs[1:] == (x, w) and gradient.grad_graph_info.inputs[1:] == (w, x)
    assert gradients(factories, graph, gradient) == [30, 20]
    with pytest.raises(Exception, match="force=True"):
        graph.autodiff()
    assert gradients(factories, graph, graph.autodiff(method="autodiff", force=True)) == [3, 2]


def test_hand_gradients_travel_up_through_parents(ir):
    class Grandparent(addons.Module):
        def build(self, x):
            factories, graph = Parent().create_graph(x)
            return graph.bind(self.add_variable_inputs("parent", factories)).call(x)

    factories, graph = Grandparent().create_graph(spec())
    assert factories.keys_flat() == ["parent.product.w"]
    assert gradients(factories, graph, addons.autodiff(graph)) == [31, 20]


def test_a_call_without_its_hand_gradient_is_refused(ir):
    _, graph = Parent().create_graph(spec(), autodiff=False)
    with pytest.raises(GradientError, match="not differentiable"):
        addons.autodiff(graph)


def test_inlining_loses_the_hand_gradient_so_it_must_be_allowed(ir):
    class Inlining(addons.Module):
        def build(self, x, error):
            self.child = Product(grad_inlining_error=error)
            return self.child(x)

    with pytest.raises(Exception, match="call_module"):
        Inlining().create_graph(spec(), "error")
    with pytest.warns(UserWarning, match="call_module") as caught:
        Inlining().create_graph(spec(), "warning")
    assert [warning.filename for warning in caught] == [__file__]
    factories, graph = Inlining().create_graph(spec(), "none")
    assert gradients(factories, graph, graph.autodiff()) == [3, 2]


def set_gradient(name, value):
    return lambda self, dy: self.var_grad.__setitem__(name, value(dy)) or dy


@pytest.mark.parametrize(
    ("build_grad", "error", "message"),
    [
        (lambda self, *dys: dys, TypeError, "`dys` is variadic"),
        (lambda self, *, dy: dy, TypeError, "positional"),
        (lambda self, dy: self.aux["other"], KeyError, "saved no 'other'"),
        (lambda self, dy: dy, Exception, "did not set"),
        (lambda self, dy: (dy, dy), Exception, "returned 2 gradients"),
        (set_gradient("v", lambda dy: dy), KeyError, "no variable 'v'"),
        (set_gradient("w", lambda dy: 1.0), TypeError, "must be a tensor"),
        (set_gradient("w", lambda dy: dy.reshape((1,))), ValueError, "shape"),
    ],
)
def test_a_faulty_build_grad_changes_nothing(ir, build_grad, error, message):
    _, graph = type("Faulty", (Product,), {"build_grad": build_grad})().create_graph(spec())
    with pytest.raises(error, match=message):
        graph.autodiff()
    assert len(graph.graph.outputs) == 1 and ir.graphs == (ir.main_graph, graph.graph)


def test_bad_settings_are_refused(ir):
    _, graph = Product().create_graph(spec())
    for attempt in (
        lambda: Product(cache=True),
        lambda: Product(grad_inlining_error="loud"),
        lambda: graph.autodiff(method="guess"),
        lambda: graph.autodiff(grads_required=graph.graph.inputs * 2),
        lambda: graph.autodiff(grads_provided=[popxl.constant(1.0)]),
    ):
        with pytest.raises(ValueError):
            attempt()
    with pytest.raises(Exception, match="only in build_grad"):
        Product().aux["x"]
