"""Checks autodiff's gradients against finite differences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import as_ints
from popxl._ir import Family, Ir, Tensor, TensorSpec, Variable
from popxl._ir.graph import ops_under, recording
from popxl._ir.streams import HostToDeviceStream, h2d_stream
from popxl._ir.tensor.creation import constant, graph_input
from popxl._ir.tracing import base_name
from popxl.compiler import CompilationOptions
from popxl.dtype_sets import FLOATS
from popxl.editing.cloning import beside, counterpart, move_ops
from popxl.errors import CoreError, GradientError
from popxl.ops.call import CallSiteInfo
from popxl.ops.composite import zeros_like
from popxl.ops.utils import cast_if_needed
from popxl.session import Session
from popxl.testing.differences import Differences, Verdict, norm
from popxl.testing.float64 import Float64Backend
from popxl.testing.running import argument_names, building, host_array, returned_tensors, stored
from popxl.testing.tolerances import check_tolerances, epsilon, position, typical_size
from popxl.transforms.autodiff import autodiff
from popxl.utils import Array

_COTANGENTS = 2  # for each output
_ELEMENTS_PER_ARGUMENT = 2**23  # how much its probes may compute
_FEWEST_PROBES, _MOST_PROBES = 8, 512
_NUDGE = 1e-3


def _load(spec: TensorSpec, name: str) -> tuple[HostToDeviceStream, Tensor]:
    """A new stream and its tensor. Floats travel as float64."""
    stream = h2d_stream(spec.shape, dtypes.float64 if spec.dtype in FLOATS else spec.dtype, f"{name}_stream")
    return stream, cast_if_needed(ops.host_load(stream, name), spec.dtype)


def _in_float64(t: Tensor) -> Tensor:
    with beside(t):
        return cast_if_needed(t, dtypes.float64)


class _Check:
    """A function and its gradient as programs, and the point at which they are checked."""

    def __init__(
        self, fn: Callable[..., Any], arrays: dict[str, Array], wrt: Sequence[str], narrows: bool
    ) -> None:
        self._fn, self._ir = fn, Ir()
        self._backend = Float64Backend(self._ir)
        options = CompilationOptions(backend=self._backend)
        with building(self._ir):
            self._streams, arguments = {}, []
            for name, array in arrays.items():
                dtype = dtypes.dtype.as_dtype(array)
                dtype = dtypes.float32 if narrows and dtype is dtypes.float64 else dtype
                self._streams[name], argument = _load(TensorSpec(array.shape, dtype), name)
                arguments.append(argument)
            site = self._trace(arguments)
            self._numbers = [k for k, t in enumerate(site.outputs) if t.dtype in FLOATS and t.nelms]
            if not self._numbers or any(t.dtype.is_complex for t in site.outputs):
                found = ", ".join(str(t.spec) for t in site.outputs)
                raise ValueError(f"{base_name(fn)} must return real floats to have a gradient, not {found}")
            self._is_single, results = len(site.outputs) == 1, [site.outputs[k] for k in self._numbers]
            self._outputs = [stored(_in_float64(t)) for t in results]
            self._forward = Session(self._ir, "cpu", False, options=options)
            self._gradients = {
                name: stored(_in_float64(gradient))
                for name, gradient in zip(
                    wrt, self._differentiate(site, map(list(arrays).index, wrt)), strict=True
                )
            }
        self._backward = Session(self._ir, "cpu", False, options=options)
        self._as_written = Session(self._ir, "cpu", False)
        self._point = {s: arrays[name].astype(s.dtype.as_numpy(), "C") for name, s in self._streams.items()}
        self._rng = np.random.default_rng(0)
        # Never near zero, where a wrong element would hide, and never 1, which would hide a rule that ignores them.
        shapes = [(_COTANGENTS, t.nelms) for t in results]
        self._cotangents = [self._rng.uniform(0.5, 1.5, s) * self._rng.choice([-1, 1], s) for s in shapes]

    def _trace(self, arguments: list[Tensor]) -> CallSiteInfo:
        """Trace the function in the main graph, where it can make variables, and move it to a graph of its own."""
        with recording(self._ir.main_graph) as added:
            results = returned_tensors(self._fn, self._fn(*arguments))
        variables: Sequence[Variable] = self._ir.main_graph.variables
        with self._ir.create_empty_graph(base_name(self._fn)) as graph:
            mapping = {t: graph_input(name=t.name, **t.spec) for t in (*arguments, *variables)}
            move_ops([op for op in added if not op.erased], mapping)
            graph.add_outputs([counterpart(t, mapping) for t in results])
        values = [constant(t.host_copy.peek(), t.dtype) for t in variables]
        return ops.call_with_info(graph, *arguments, *values)

    def _differentiate(self, site: CallSiteInfo, positions: Iterable[int]) -> list[Tensor]:
        graph, self._seeds, seeds = site.called_graph, [], []
        required = [graph.inputs[k] for k in positions]
        self._rules = dict.fromkeys(
            f"{op.kind} at {op.source}"
            for op in ops_under(graph)
            if op.family is Family.CUSTOM and op.definition.gradient
        )
        info = autodiff(graph, [graph.outputs[k] for k in self._numbers], required, allow_unused=True)
        for result in (site.outputs[k] for k in self._numbers):
            with beside(result):
                stream, seed = _load(result.spec, "cotangent")
            self._seeds.append(stream)
            seeds.append(seed)
        results = ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))
        found = dict(zip(info.outputs, results, strict=True))
        return [found[t] if t in found else zeros_like(t) for t in required]

    def failure(self, rtol: float | None, atol: float | None) -> str | None:
        """What is wrong, if anything."""
        for name, stream in self._streams.items():
            if stream.dtype is dtypes.float64 and np.isnan(self._point[stream]).any():
                return f"`{name}` holds NaN, so no gradient can be checked"
        with self._forward:
            results = self._forward.run(self._point)
        for sink, cotangents in zip(self._outputs, self._cotangents, strict=True):
            cotangents[:, np.isinf(results[sink]).ravel()] = 0  # as under a mask: it has no slope
        claimed = self._claims(self._backward)
        if isinstance(claimed, str):
            return claimed
        # A formula that is right in float64 can still give NaN in the function's own dtypes.
        if isinstance(fault := self._claims(self._as_written), str):
            return fault
        verdicts, moved = self._judge(claimed, rtol, atol), ""
        for wanted, move, how in (
            (lambda found: found["rough"], self._nudge, " (moved off a kink)"),
            (lambda found: not found["right"], self._rescale, " (rescaled, since nothing changed before)"),
        ):
            found = Counter(verdict.outcome for own in verdicts.values() for verdict in own)
            if wanted(found) and not found["wrong"]:
                move()
                if not isinstance(claimed := self._claims(self._backward), str):
                    verdicts, moved = self._judge(claimed, rtol, atol), how
        return self._conclusion(verdicts, moved)

    def _judge(
        self, claimed: dict[str, Array], rtol: float | None, atol: float | None
    ) -> dict[str, list[Verdict]]:
        """The verdicts on each argument at the present point."""

        def run() -> list[Array]:
            results = self._forward.run(self._point)
            return [results[stream].ravel() for stream in self._outputs]

        # The slopes are exact but for the constants, which were rounded as the function was traced.
        precision = max([1e-6, *map(epsilon, self._backend.constant_dtypes & FLOATS)])
        rtol = max(1e-4, 3 * precision) if rtol is None else rtol
        probes = min(max(_ELEMENTS_PER_ARGUMENT // self._backend.elements, _FEWEST_PROBES), _MOST_PROBES)
        verdicts = {}
        with self._forward:
            for name, gradient in claimed.items():
                typical = np.array([norm(row) for row in gradient]) / np.sqrt(gradient.shape[1])
                margin = precision * typical if atol is None else np.full_like(typical, atol)
                x = self._point[self._streams[name]].reshape(-1)
                differences = Differences(run, x, self._cotangents, gradient, rtol, margin)
                verdicts[name] = list(differences.verdicts(probes, self._rng))
        return verdicts

    def _conclusion(self, verdicts: dict[str, list[Verdict]], moved: str) -> str | None:
        counts = {name: Counter(verdict.outcome for verdict in own) for name, own in verdicts.items()}
        if wrong := [self._mismatch(name, verdicts[name], moved) for name in counts if counts[name]["wrong"]]:
            return "\n".join(wrong) + self._suspects()
        for name, found in counts.items():
            if found["rough"] > found["right"]:
                rough = next(verdict for verdict in verdicts[name] if verdict.outcome == "rough")
                return (
                    f"the gradient of `{name}` cannot be checked: finite differences do not settle at "
                    f"{self._element(name, rough)}{moved}. Choose a point where {base_name(self._fn)} is smooth"
                )
        if any(found["right"] for found in counts.values()):
            return None
        return (
            f"nothing was checked: the results of {base_name(self._fn)} do not measurably change with "
            f"{', '.join(f'`{name}`' for name in counts)}, so a wrong gradient could pass. Choose a point where they do"
        )

    def _claims(self, session: Session) -> dict[str, Array] | str:
        """Each argument's gradient for each cotangent of each output, or else an account of the first bad value.

        A result may be infinite, as under a mask. So may a gradient that only its own dtype cannot hold.
        """
        is_wide = session is self._backward
        where = "" if is_wide else " in the function's own dtypes, though not in float64"
        runs = []
        with session:
            for seed, cotangents in zip(self._seeds, self._cotangents, strict=True):
                zeros = {stream: np.zeros(stream.shape) for stream in self._seeds}
                runs += [session.run(self._point | zeros | {seed: c.reshape(seed.shape)}) for c in cotangents]
        titles = {stream: self._output(k) for k, stream in enumerate(self._outputs)}
        titles |= {stream: f"the gradient of `{name}`" for name, stream in self._gradients.items()}
        for stream, title in titles.items():
            must_be_finite = is_wide and stream not in self._outputs
            for values in (run[stream] for run in runs):
                if (bad := np.flatnonzero(~np.isfinite(values) if must_be_finite else np.isnan(values))).size:
                    value = "NaN" if np.isnan(values.flat[bad[0]]) else values.flat[bad[0]]
                    at = f" at {position(bad[0], values.shape)}" if values.ndim else ""
                    count = f"{bad.size} of {values.size} elements are affected"
                    return f"{title} is {value}{at}{where}: {count}{self._suspects()}"
        return {name: np.stack([run[s].ravel() for run in runs]) for name, s in self._gradients.items()}

    def _nudge(self) -> None:
        """Move off the kinks and ties: towards zero, and from zero upwards, which stays in most domains."""
        for x in (self._point[self._streams[name]] for name in self._gradients):
            shares = _NUDGE * self._rng.uniform(0.1, 1, x.shape)
            x[...] = np.where(x == 0, typical_size(x) * shares, x * (1 - shares))

    def _rescale(self) -> None:
        """Bring each argument to a size near 1, where few functions are saturated or lost in rounding."""
        for x in (self._point[self._streams[name]] for name in self._gradients):
            x /= typical_size(x) * self._rng.uniform(1.5, 2.5)
            x[x == 0] = self._rng.uniform(0.25, 0.75, np.count_nonzero(x == 0))  # where products are flat

    def _output(self, index: int) -> str:
        return "the result" if self._is_single else f"result {self._numbers[index]}"

    def _element(self, name: str, verdict: Verdict) -> str:
        x = self._point[self._streams[name]]
        return f"{name}{position(verdict.element, x.shape)} = {x.flat[verdict.element]:.6g}"

    def _suspects(self) -> str:
        return "".join(f"\n  {rule} has a gradient rule of its own" for rule in list(self._rules)[:5])

    def _mismatch(self, name: str, verdicts: list[Verdict], moved: str) -> str:
        wrong = [verdict for verdict in verdicts if verdict.outcome == "wrong"]
        worst = max(wrong, key=lambda verdict: abs(verdict.claimed - verdict.measured))
        ratios = np.array([verdict.claimed for verdict in wrong]) / [verdict.measured for verdict in wrong]
        pattern = ""
        if not any(verdict.claimed for verdict in wrong):
            pattern = ", where autodiff gives zero: a term is missing, or detached"
        elif len(wrong) > 1 and np.isfinite(ratios).all() and np.allclose(ratios, ratios[0], 2e-3, 0):
            pattern = f", where autodiff gives {np.median(ratios):.4g} times the true value"
        return (
            f"the gradient of `{name}` (argument {list(self._streams).index(name)}) does not match finite "
            f"differences in {len(wrong)} of the {len(verdicts)} elements tried{pattern}.\n"
            f"  at {self._element(name, worst)}{moved}, "
            f"for a random gradient of {self._output(worst.row // _COTANGENTS)}:\n"
            f"    autodiff            {worst.claimed:.6g}\n"
            f"    finite differences  {worst.measured:.6g}\n"
            f"    difference          {abs(worst.claimed - worst.measured):.3g}, "
            f"where {worst.tolerance:.3g} is allowed"
        )


def check_grads(
    fn: Callable[..., Any],
    /,
    *arrays: Any,
    wrt: int | Iterable[int] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise AssertionError unless autodiff's gradients of `fn` at these arrays match finite differences.

    `fn` is traced in the arrays' dtypes, or with float32 for float64 if it needs that. Both sides are then computed in
    float64, so float16 is checked nearly as strictly as float32. Each float result gets random gradients. A small
    argument is checked element by element; a large one in groups, which are halved down to the element at fault.
    A point on a kink is moved slightly off it, and one where nothing measurably changes is rescaled.

    It also fails if a result or a gradient is NaN, in float64 or in the function's own dtypes, or if the results do
    not change with the arguments.

    Args:
        fn: As for `evaluate`.
        arrays: As for `evaluate`. Integers and bools are passed on, and have no gradient.
        wrt: The positions of the arguments to check. By default, all floats.
        rtol: The error allowed, relative to each element of the gradient. The default is 1e-4, or three steps of the
            dtype if `fn` has rounded 16-bit constants: 3e-3 for float16.
        atol: The error allowed beyond that. The default is 1e-6, or one such step, of the gradient's root mean square.
    """
    __tracebackhide__ = True
    check_tolerances(rtol, atol)
    if rtol is not None and rtol >= 1:
        raise ValueError(f"rtol must be below 1, or a gradient of zero would always pass, but is {rtol}")
    named = {}
    for name, data in zip(argument_names(fn, len(arrays)), arrays, strict=True):
        array = host_array(data, name, downcast=False)
        named[name] = host_array(array, name, downcast=array.dtype.kind in "iu")
    chosen = _chosen(named, wrt)
    try:
        try:
            check = _Check(fn, named, chosen, narrows=False)
        except (CoreError, TypeError, ValueError):
            if all(array.dtype != np.float64 for array in named.values()):
                raise
            check = None
        check = check or _Check(fn, named, chosen, narrows=True)
    except GradientError as error:
        raise AssertionError(f"{base_name(fn)} cannot be differentiated: {error}") from None
    with np.errstate(all="ignore"):
        failure = check.failure(rtol, atol)
    if failure:
        raise AssertionError(failure)


def _chosen(arrays: dict[str, Array], wrt: int | Iterable[int] | None) -> list[str]:
    """The names of the arguments to check."""
    names = list(arrays)
    floats = [name for name, array in arrays.items() if dtypes.dtype.as_dtype(array) in FLOATS and array.size]
    if wrt is None and any(array.dtype.kind == "c" for array in arrays.values()):
        raise TypeError("the gradient of a complex argument cannot be checked: choose the others with `wrt`")
    positions = [names.index(name) for name in floats] if wrt is None else as_ints(wrt, "wrt")
    for k in positions:
        if not -len(names) <= k < len(names) or names[k] not in floats:
            valid = [names.index(name) for name in floats]
            raise ValueError(f"wrt names argument {k}, but those that hold floats are {valid}")
    if not positions:
        found = ", ".join(f"`{name}` is {array.dtype}{list(array.shape)}" for name, array in arrays.items())
        raise ValueError(f"check_grads needs an argument that holds floats to check{found and ': '}{found}")
    return list(dict.fromkeys(names[k] for k in positions))
