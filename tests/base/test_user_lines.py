"""Errors, ops and tensors name a line of the user's, whatever libraries stand between."""

import functools
import importlib
import inspect
import pickle
import sys

import numpy as np
import pytest

import popxl
from popxl import ops

LIBRARY = """
import contextlib, functools
import popxl
from popxl.extending import register_library

def double(t):
    return functools.reduce(popxl.ops.add, [t, t])

def check(size):
    raise ValueError(f"{size} is no size")

@contextlib.contextmanager
def block(size):
    if size < 0:
        check(size)
    yield size

class Layer:
    @functools.cached_property
    def weight(self):
        return popxl.variable(1.0)

    def resize(self, size):
        raise ValueError(f"{size} is no size")

register_library(__name__)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(name, source):
        path = tmp_path / f"{name}.py"
        path.write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
        monkeypatch.setitem(sys.modules, name, module)
        module.__loader__.exec_module(module)
        return module

    return load


def here():
    return __file__, inspect.currentframe().f_back.f_lineno


def test_the_ops_of_a_registered_library_are_its_users(load):
    library = load("some_layers", LIBRARY)
    with popxl.Ir().main_graph:
        weight, made = library.Layer().weight, here()
        assert weight.source == made
        assert library.double(weight).source == here()


@pytest.mark.parametrize(
    "use", [lambda m: m.check(-1), lambda m: m.Layer().resize(-1), lambda m: m.block(-1).__enter__()]
)
def test_the_errors_of_a_registered_library_name_its_users_line_once(load, use):
    with pytest.raises(ValueError) as caught:
        use(load("some_layers", LIBRARY))
    assert str(caught.value) == f"-1 is no size\n  at {__file__}:{use.__code__.co_firstlineno}"


def test_the_users_own_error_passes_through_a_block_unchanged(load):
    with pytest.raises(KeyError) as caught, load("some_layers", LIBRARY).block(1), popxl.ipu(1):
        raise KeyError("mine")
    assert caught.value.args == ("mine",)


def test_a_users_file_may_have_the_name_of_a_standard_module(load):
    module = load("turtle", "import popxl\ndef build():\n    return popxl.constant(1)\n")
    with popxl.Ir().main_graph:
        assert module.build().source == (module.__file__, 3)


def test_the_standard_library_is_passed_over():
    @functools.singledispatch
    def apply(t):
        raise NotImplementedError

    apply.register(popxl.Tensor, ops.relu)
    with popxl.Ir().main_graph:
        assert apply(popxl.constant(np.ones(2))).source == here()


def test_a_function_is_one_object_wherever_it_is_exported():
    assert popxl.variable is popxl.tensor.variable is pickle.loads(pickle.dumps(popxl.variable))
