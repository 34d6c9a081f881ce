"""Runs PyTorch's own table of operators through `from_torch`, values and gradients: `make test-torch-ops`.

A sample is right, refused with an error, or wrong. Some run again with their values rounded, which puts them on
ties, zeros and bounds. Of a random result only the shape and dtype count.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import io
import logging
import multiprocessing
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import popxl
from popxl.errors import CoreError, InternalError, UnsupportedOpError
from popxl.extending import plain_array
from popxl.importers.torch.translation.model_translator import ModelTranslator
from tests.importers.torch.oracle import results_and_gradients, run, tensors_in

OPERATORS = {op.full_name: op for op in op_db if op.supports_dtype(torch.float32, "cpu")}
BATCH = 24  # export is slow, so several samples are imported as one module
ROUNDED = 12  # at most, for each operator
BREAKS_TIES_FREELY = ("kthvalue", "mode", "topk", "sort", "argsort", "msort")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Sample(NamedTuple):
    """A call of an operator, with PyTorch's results, the slopes given to them, and the gradients."""

    title: str
    function: object
    tensors: list
    results: list
    slopes: dict
    gradients: dict
    is_random: bool


@contextlib.contextmanager
def unseeded():
    """The table seeds each random call so that it repeats its numbers, which `from_torch` refuses."""
    with (
        mock.patch("torch.manual_seed", lambda _: None),
        mock.patch("torch.testing._utils.freeze_rng_state", contextlib.nullcontext),
    ):
        yield


def _gradients(results, slopes, tensors):
    sources = {i: t for i, t in enumerate(tensors) if t.requires_grad}
    if not slopes:
        return {}
    outputs = [results[i] for i in slopes]
    found = torch.autograd.grad(
        outputs, list(sources.values()), list(slopes.values()), materialize_grads=True
    )
    return dict(zip(sources, found, strict=True))


def _sample(op, title, arguments):
    leaves, nesting = pytree.tree_flatten(arguments)
    tensors = tensors_in(leaves)

    def function(given):
        remaining = iter(given)
        filled = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, nesting)
        return tensors_in(op(first, *args, **kwargs))

    state = torch.get_rng_state()
    with unseeded():
        results = function([t.clone() for t in tensors])
    is_random = not torch.equal(state, torch.get_rng_state())
    slopes = {
        i: torch.randn_like(t) for i, t in enumerate(results) if t.requires_grad and op.supports_autograd
    }
    gradients = _gradients(results, slopes, tensors)
    return Sample(title, function, [t.detach() for t in tensors], results, slopes, gradients, is_random)


def samples_of(op, dtype=torch.float32):
    """Those that PyTorch itself can run."""

    def prepared(t, rounds):
        copy = t.detach().clone() if t.layout != torch.strided else t.detach().contiguous().clone()
        return (copy.round() if rounds and t.is_floating_point() else copy).requires_grad_(t.requires_grad)

    torch.manual_seed(0)
    given = list(op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd))
    for rounds in (False,) if op.name in BREAKS_TIES_FREELY else (False, True):
        for index, sample in list(enumerate(given))[:: 1 + len(given) // ROUNDED if rounds else 1]:
            arguments = sample.input, tuple(sample.args), dict(sample.kwargs)
            try:
                arguments = pytree.tree_map_only(torch.Tensor, lambda t, r=rounds: prepared(t, r), arguments)
                yield _sample(op, f"{index}{' rounded' * rounds}", arguments)
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
                continue


class Call(nn.Module):
    """The tensors that get gradients are parameters, and the others are inputs."""

    def __init__(self, sample):
        super().__init__()
        self.function = sample.function
        for i in sample.gradients:
            self.register_parameter(str(i), nn.Parameter(sample.tensors[i].clone()))

    def forward(self, inputs):
        return self.function([getattr(self, str(i), t) for i, t in enumerate(inputs)])


class Batch(nn.ModuleList):
    def forward(self, inputs):
        results, failure = [], RuntimeError("some samples cannot be traced")
        failure.untraced = {}
        for n, (call, given) in enumerate(zip(self, inputs, strict=True)):
            try:
                results.append(call(given))
            except Exception as error:
                failure.untraced[n] = str(error)
        if failure.untraced:
            raise failure
        return results


def _ours(samples):
    """Our results and gradients by name."""
    inputs = [[None if i in s.gradients else t for i, t in enumerate(s.tensors)] for s in samples]
    with unseeded():
        model = popxl.from_torch(Batch(map(Call, samples)), (inputs,))
    slopes = {f"output.{n}.{i}": g for n, sample in enumerate(samples) for i, g in sample.slopes.items()}
    with model.ir.main_graph, popxl.in_sequence():
        found = results_and_gradients(model, model.call_with_info(inputs), slopes)
        return run(found) if found else {}


def _difference(found, expected, types_only):
    """What is wrong with an array, if anything."""
    wanted = plain_array(expected.to_dense())
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return f"{found.dtype}{found.shape}, not {wanted.dtype}{wanted.shape}"
    if expected.dtype is torch.bfloat16:
        found, wanted = found.astype(np.float32), wanted.astype(np.float32)
    tolerance = TOLERANCES.get(expected.dtype, 1e-4 * expected.is_floating_point())
    scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
    is_close = np.isclose(found, wanted, rtol=tolerance, atol=tolerance * scale / 4, equal_nan=True)
    if not tolerance:
        is_close = found == wanted
    return None if types_only or is_close.all() else f"{found[~is_close][:3]}, not {wanted[~is_close][:3]}"


def _faults(name, sample, number, found):
    """Where PyTorch's own rounding errors are large, a result may match its float64 result instead."""
    types_only = sample.is_random or "empty" in name
    ours = {f"result {i}": found[f"output.{number}.{i}"] for i in range(len(sample.results))}
    for i, gradient in sample.gradients.items():
        ours[f"gradient {i}"] = found.get(
            f"d {number}.{i}", plain_array(torch.zeros(gradient.shape, dtype=gradient.dtype))
        )
    for index, expected in enumerate([*sample.results, *sample.gradients.values()]):
        what, value = list(ours.items())[index]
        difference = _difference(value, expected, types_only)
        if difference and _difference(value, _in_float64(sample, index, expected), types_only):
            yield f"{what} is {difference}"


def _in_float64(sample, index, like):
    """One of a sample's results and gradients, computed in float64 and then rounded."""
    tensors = [t.double() if t.is_floating_point() else t.clone() for t in sample.tensors]
    tensors = [t.requires_grad_(i in sample.gradients) for i, t in enumerate(tensors)]
    try:
        results = sample.function(tensors)
        slopes = {i: slope.to(results[i].dtype) for i, slope in sample.slopes.items()}
        return [*results, *_gradients(results, slopes, tensors).values()][index].to(like.dtype)
    except RuntimeError:
        return like


def outcomes(name, samples):
    """For each sample, its title, "right", "refused" or "wrong", and the details."""
    with mock.patch.object(
        ModelTranslator,
        "raise_if_unsupported",
        autospec=True,
        side_effect=ModelTranslator.raise_if_unsupported,
    ) as check:
        try:
            found = _ours(samples)
        except Exception as error:
            found = error
    if isinstance(found, dict):
        faults = ["; ".join(_faults(name, sample, n, found)) for n, sample in enumerate(samples)]
        return [
            (s.title, "wrong" if fault else "right", fault) for s, fault in zip(samples, faults, strict=True)
        ]
    # Knowing which samples an import refused spares importing each alone.
    refused = getattr(found.__cause__, "untraced", {})
    if isinstance(found, UnsupportedOpError) and check.called:
        problems = check.call_args.args[0].problems.items()
        refused = {int(p or 0): " ".join(why) for why, lines in problems for ps in lines.values() for p in ps}
    if refused:
        others = [sample for n, sample in enumerate(samples) if n not in refused]
        listed = [(samples[n].title, "refused", why) for n, why in refused.items()]
        return listed + (outcomes(name, others) if others else [])
    if len(samples) > 1:
        return [outcome for sample in samples for outcome in outcomes(name, [sample])]
    is_refusal = isinstance(found, CoreError) and not isinstance(found, InternalError)
    return [(samples[0].title, "refused" if is_refusal else "wrong", f"{type(found).__name__}: {found}")]


def check_operator(name, limit=None, dtype=torch.float32):
    """The outcomes of an operator's samples, or of `limit` of them at random."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(samples_of(OPERATORS[name], dtype))
        if limit is not None and len(samples) > limit:
            samples = [
                samples[i] for i in sorted(np.random.default_rng(0).choice(len(samples), limit, False))
            ]
        return [o for start in range(0, len(samples), BATCH) for o in outcomes(name, samples[start:][:BATCH])]


def _quietly(name, limit, dtype):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()):  # export prints the graphs that it fails on
        return check_operator(name, limit, dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators to run, by default all")
    parser.add_argument("--samples", type=int, help="at most this many samples of each")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--refusals", action="store_true", help="also show why samples are refused")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    names = [name for name in options.names or OPERATORS if OPERATORS[name].supports_dtype(dtype, "cpu")]
    operators, samples = collections.Counter(), collections.Counter()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(_quietly, name, options.samples, dtype) for name in names]
        for name, job in zip(names, jobs, strict=True):
            counts = collections.Counter(verdict for _, verdict, _ in job.result())
            samples += counts
            operators[
                "wrong" if "wrong" in counts else " and ".join(sorted(counts)) or "without samples"
            ] += 1
            print(name, dict(counts), flush=True)
            for shown in ("wrong", "refused")[: 1 + options.refusals]:
                for title, verdict, details in [o for o in job.result() if o[1] == shown][:2]:
                    print(f"    {verdict}, sample {title}: {' '.join(details.split())[:300]}", flush=True)
    print(f"torch {torch.__version__}\noperators: {dict(operators)}\nsamples: {dict(samples)}")
    return bool(samples["wrong"])


if __name__ == "__main__":
    sys.exit(main())
