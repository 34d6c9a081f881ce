"""One compiled call of a model."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import popxl
from poptorch._logging import logger
from poptorch.errors import Error, as_poptorch_errors
from poptorch.hardware import device_for
from poptorch.lowering.batching import Batching
from poptorch.lowering.outputs import Outputs, Returned
from poptorch.lowering.placement import place
from poptorch.lowering.random_state import RandomState
from poptorch.lowering.weights import Grouping, Weights
from poptorch.options import Options, translation
from poptorch.tracing import Traced, Tracer
from popxl import Chip, Profile, editing
from popxl.errors import OutOfMemoryError
from popxl.extending import collector_paused, resolve_device, run_in_order
from popxl.utils import Array
from popxl_addons.trainer import MicroBatch, Step, StepPlan, StepSession

if TYPE_CHECKING:
    from poptorch.lowering.updates import Updates

_SYNTHETIC_DATA = (None, "zeros", "normal", "uniform")

_Reader = tuple[int, Callable[[Array], torch.Tensor]]  # which array of a run to take, and how


class Program:
    """Traces a module, and compiles the step that its options ask for. It reads no weight until it is attached.

    Args:
        module: What holds the weights.
        call: Runs the module on a list of tensors, and returns a list of tensors.
        inputs: The tensors of a whole call, by name.
        options: The executor's.
        updates: The optimiser, or None in inference.
        groupings: For each weight that differs between replicas, the arguments of `replicaGrouping`.
        tracer: One that may have traced the module already.
        is_estimate: Whether only `ir` is wanted, and so no session.

    Attributes:
        ir: The program.
        model: What was traced.
        chip: The name of the device's chip, if it has one.
        step: What the trainer has built.
        session: What runs it.
        weights: The module's parameters and buffers, by name. One that is tied has its first name.
        changing: The names of those that a run may change.
        named_buffers: The names of those that `updatableNamedBuffers` lists.
        tensor_names: All that can be anchored.
        transfers: How many micro-batches a call sends of each input, and receives of each result.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Callable[[torch.nn.Module, list[torch.Tensor]], list[torch.Tensor]],
        inputs: Mapping[str, torch.Tensor],
        options: Options,
        updates: Updates | None = None,
        groupings: Mapping[str, Grouping] | None = None,
        tracer: Tracer | None = None,
        is_estimate: bool = False,
    ) -> None:
        self.ir, self.updates, self._batching = translation.new_ir(options), updates, Batching(options)
        examples = {name: self._batching.example(name, t) for name, t in inputs.items()}
        self._weights = Weights(module, self.ir, groupings or {})
        self.weights = self._weights.tensors
        self.named_buffers = self._weights.buffers(options._popart.options.get("updatableNamedBuffers", ()))
        # The importer would keep PyTorch's groups under this option, which is there to change them.
        shared = self.ir.options
        is_strided, shared.groupNormStridedChannelGrouping = shared.groupNormStridedChannelGrouping, False
        with collector_paused(), self._weights.as_on_one_replica():
            traced = (tracer or Tracer())(module, call, examples, options, updates is not None, self.ir)
            gc.collect(0)  # the trace is all young, and compiling can now reuse its memory
        shared.groupNormStridedChannelGrouping = is_strided
        try:
            with as_poptorch_errors(), collector_paused():
                outputs = self._build(traced, options)
                if not is_estimate:
                    self._compile()
                    self._connect(outputs, inputs)
        except BaseException:
            traced.undo()
            raise

    def _build(self, traced: Traced, options: Options) -> Outputs:
        training, variables = self.updates is not None, self._weights.declare(traced.model)
        outputs = Outputs(traced, options, variables, training)
        batch = MicroBatch.from_model(traced.model, variables)
        ipus = 1 + max(
            (op.ipu for graph in editing.callees_first(batch.graph) for op in graph.ops), default=0
        )
        self._device = resolve_device(device_for(options, ipus), ipus * options.replication_factor)
        self.model, self.chip = traced.model, self._device.chip
        outputs.name_in(batch)
        self._weights.check_writes(batch, options)
        written, placement = set(batch.updates), place(batch, options, training)
        self._random = RandomState(batch, options)
        with as_poptorch_errors(ValueError):
            plan = StepPlan(
                outputs=outputs.plan,
                synthetic_data=translation.numbered_choice(options, "syntheticDataMode", _SYNTHETIC_DATA),
                locations=self._random.on_chip(translation.locations(options)),
                overlapped_inputs=traced.overlapped_inputs,
                memory_proportions=options.available_memory_proportion,
                **placement,
                **self._loops_and_update(traced, options, bool(outputs.trained)),
            )
        self.step = Step(batch, plan)
        self.changing = [name for name in variables if name in written or name in self.step.trained]
        return outputs

    def _compile(self) -> None:
        self._weights.warn_of_shared_memory(self.changing)
        try:
            self.session = StepSession(self.step, self._device)
        except OutOfMemoryError as error:
            advice = "To see what takes the memory, run the script with `popxl profile`."
            raise Error("\n".join([*error.findings, advice]), type=type(error).__name__) from None

    def _loops_and_update(self, traced: Traced, options: Options, has_gradients: bool) -> dict[str, Any]:
        if self.updates is None or not has_gradients:
            if self.updates is not None:
                logger.warning(
                    "the loss depends on no parameter that requires a gradient, so nothing is trained"
                )
            return {"device_iterations": self._batching.micro_batches}
        return {
            "loss": traced.loss,
            "device_iterations": options.device_iterations,
            "accumulation": options.Training.gradient_accumulation,
            "mean_over": "all",
            **self.updates.plan_fields(self.ir),
        }

    def _connect(self, outputs: Outputs, inputs: Mapping[str, torch.Tensor]) -> None:
        """Work out here all that a run would otherwise repeat."""
        step, batching, positions = self.step, self._batching, {name: n for n, name in enumerate(inputs)}
        names = {stream: name for name, stream in step.inputs.items()}
        self._inputs = [
            (positions[names[stream]], batching.splitter(names[stream], stream))
            for stream in self.session.expected_inputs()
        ]
        is_synthetic = step.plan.synthetic_data is not None
        sent = [output.stream for output in step.outputs.values()]
        sent = sent if is_synthetic else list(self.session.create_host_outputs())
        self._output_types = [(batching.host_shape(stream), stream.dtype.as_numpy()) for stream in sent]

        def reader(returned: Returned) -> _Reader:
            output = step.outputs[returned.key]
            return sent.index(output.stream), batching.joiner(output, returned)

        self._results = [reader(returned) for returned in outputs.results]
        written = {} if is_synthetic else outputs.written
        self._written = [(positions[name], *reader(returned)) for name, returned in written.items()]
        self._anchors = {short: reader(returned) for short, returned in outputs.anchors.items()}
        self._last: dict[int, Array] | None = None
        self.tensor_names = outputs.tensor_names
        self.transfers = (
            batching.micro_batches * batching.replicas,
            [step.outputs[returned.key].transfers * batching.replicas for returned in outputs.results],
        )

    @property
    def is_attached(self) -> bool:
        """Whether it holds its device."""
        return self._device.isAttached

    def attach(self) -> None:
        """Take the device, and send it the module's weights as they stand. Other state goes on from where it was."""
        self._device.attach()
        try:
            self.write_weights({name: self.weights[name] for name in self._weights.variables})
        except BaseException:
            self.detach()
            raise

    def detach(self) -> None:
        """Give up the device. Its values can still be read, and no other process has to take part."""
        self._device.release(fetches=True)

    def run(self, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
        """Returns the results, and by its position the new value of each input that `forward` writes."""
        if self.step.plan.synthetic_data:
            found = [np.zeros(shape, dtype) for shape, dtype in self._output_types]
            run_in_order(self.session, [], [])
        else:
            found = [np.empty(shape, dtype) for shape, dtype in self._output_types]
            run_in_order(self.session, [split(tensors[position]) for position, split in self._inputs], found)
        if self._anchors:
            self._last = {index: found[index] for index, _ in self._anchors.values()}
        written = {}
        for position, index, join in self._written:
            written[position] = self._batching.by_group(join(found[index]), tensors[position].shape)
        return [join(found[index]) for index, join in self._results], written

    def anchored(self, short_name: str) -> torch.Tensor:
        """An anchor's value in the last run."""
        if self._last is None:
            raise Error(f"the anchor {short_name!r} has no value until the model has been called")
        index, join = self._anchors[short_name]
        return join(self._last[index]).clone()

    def read_weights(self, names: Iterable[str] | None = None) -> dict[str, torch.Tensor]:
        """The latest values, in the device's dtypes. They are views, which the next transfer overwrites."""
        return self._weights.read(self.session, self._weights.variables if names is None else names)

    def write_weights(self, values: Mapping[str, torch.Tensor]) -> None:
        """Overwrite these weights."""
        self._weights.write(self.session, values)

    def profile(self, chip: str | Chip | None = None) -> Profile:
        """What one call would need on IPUs, by default on the device's chip."""
        return self.session.profile() if chip is None else popxl.estimate(self.ir, chip)

    @property
    def cycles(self) -> int:
        """The estimate for one call."""
        return self.profile().cycles

    @property
    def rng_state(self) -> list[int]:
        """The seed, and the number of calls that have drawn on it."""
        return list(self.session.rounding_state)

    @rng_state.setter
    def rng_state(self, state: Any) -> None:
        self._random.restore(self.session, state)
