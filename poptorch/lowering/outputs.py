"""What a call brings back: results, written inputs and anchors."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from poptorch.enums import OutputMode
from poptorch.errors import Error
from poptorch.options import Options
from popxl import Graph, Tensor, ops
from popxl.extending import has_effects, reachable
from popxl_addons.trainer import MicroBatch, Output

if TYPE_CHECKING:
    from poptorch.tracing import Traced

GRADIENT, UPDATED = "Gradient___", "UpdatedVar___"

_MODES = {OutputMode.Final: "final", OutputMode.Sum: "sum"}


class Returned(NamedTuple):
    """One output of the step.

    Attributes:
        key: Its name there.
        title: What an error calls it.
        location: The line that computes it.
        is_batched: False if it is the same for all micro-batches, and so is returned once.
    """

    key: str
    title: str
    location: str = ""
    is_batched: bool = True


def _varying(graph: Graph) -> set[Tensor]:
    """What depends on an input, a weight, the seed or the host."""
    found = set(graph.inputs)
    for op in graph.ops:
        if op.has_effect or not found.isdisjoint(op.inputs) or any(map(has_effects, op.called_graphs)):
            found.update(op.outputs)
    return found


def _results_among(tensors: set[Tensor], operand: Tensor) -> list[Tensor]:
    return [t for op in operand.consumers for t in op.outputs if t in tensors]


class Outputs:
    """Chooses a step's outputs. Make it before the `MicroBatch`, which copies the graph, and then call `name_in`.

    Attributes:
        plan: The plan's `outputs`.
        results: Those of `forward`, in order.
        written: The inputs that `forward` writes, by name.
        anchors: The anchors, by short name.
        trained: The weights that the loss has a gradient for.
        tensor_names: All that can be anchored.
    """

    def __init__(self, traced: Traced, options: Options, weights: Iterable[str], training: bool) -> None:
        model, self._options = traced.model, options
        default = OutputMode.Final if training else OutputMode.All
        self._mode = default if options.defaultOutputMode() else options.output_mode
        self._check_overlap(traced)
        self.plan: dict[str, Output] = {}
        self._tensors: dict[str, Tensor] = {}
        varying, outputs = _varying(model.graph), model.outputs
        self.results = [
            self._add(name, f"result {index}", outputs[name], overlap=name in traced.overlapped_outputs)
            if outputs[name] in varying
            else self._add(name, f"result {index}", outputs[name], OutputMode.Final)._replace(
                is_batched=False
            )
            for index, name in enumerate(traced.outputs)
        ]
        new_values = model.graph.outputs[len(model.output_names) + len(model.updated) :]
        self.written = {
            name: self._add(f"written:{name}", f"the argument {name}", t, OutputMode.All)
            for name, t in zip(model.updated_inputs, new_values, strict=False)
        }

        values = {**model.inputs, **{name: model.weight_inputs[name] for name in weights}, **traced.tensors}
        self.trained = model.trainable(outputs[traced.loss]) if training and traced.loss else {}
        sources = {name: (t, "") for name, t in values.items()}
        sources |= {
            prefix + name: (t, prefix) for prefix in (GRADIENT, UPDATED) for name, t in self.trained.items()
        }
        if self.trained and traced.loss:
            reached = model.reached_by_gradients(outputs[traced.loss])
            on_path = set(reachable(self.trained.values(), partial(_results_among, reached)))
            sources |= {GRADIENT + name: (t, GRADIENT) for name, t in traced.tensors.items() if t in on_path}
        self.tensor_names = list(sources)
        self.anchors: dict[str, Returned] = {}
        for short, (name, has_no_mode, mode, period) in options.anchored_tensors.items():
            if name not in sources:
                raise Error(
                    f"the model has no tensor {name!r} to anchor as {short!r}. Compile it without that anchor, and "
                    "see getTensorNames()"
                )
            key, (t, prefix) = f"anchor:{short}", sources[name]
            gradient_of, after_update = key if prefix == GRADIENT else None, prefix == UPDATED
            own = () if has_no_mode else (mode, period)
            self.anchors[short] = self._add(
                key, f"the anchor {short}", t, *own, gradient_of=gradient_of, after_update=after_update
            )
        self._first = len(model.graph.outputs)
        model.graph.add_outputs(list(self._tensors.values()))

    def name_in(self, batch: MicroBatch) -> None:
        """Make them results of the micro-batch."""
        batch.results |= zip(self._tensors, batch.graph.outputs[self._first :], strict=True)
        if not self.plan:  # a step needs an output, even if `forward` only prints or writes buffers
            with batch.graph:
                batch.results["nothing"], self.plan["nothing"] = ops.init((), "float32"), Output("final")

    def _add(
        self, key: str, title: str, t: Tensor, mode: OutputMode | None = None, period: int = 1, **more: Any
    ) -> Returned:
        if mode is None:
            mode, period = self._mode, self._options.output_return_period
        every, iterations = period if mode is OutputMode.EveryN else 1, self._options.device_iterations
        if iterations % every:
            raise Error(
                f"the period of OutputMode.EveryN, {every}, must divide deviceIterations, {iterations}"
            )
        self._tensors[key], self.plan[key] = t, Output(_MODES.get(mode, "all"), every, **more)
        return Returned(key, title, str(t.producer.source) if t.producer else "")

    def _check_overlap(self, traced: Traced) -> None:
        if not (traced.overlapped_inputs or traced.overlapped_outputs):
            return
        if self._options._execution_strategy.is_pipelined:
            raise Error(
                "overlapped IO does not work with PipelinedExecution, the default. Use ShardedExecution"
            )
        if not traced.model.ir.options.numIOTiles:
            raise Error("overlapped IO needs IO tiles. Set some aside with TensorLocations.numIOTiles")
        if self._mode not in (OutputMode.All, OutputMode.Sum):
            raise Error(f"overlapped IO needs OutputMode.All or Sum, not {self._mode.name}")
