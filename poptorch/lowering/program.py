"""One compiled call of a model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

import popxl
from poptorch.errors import Error, as_poptorch_errors, require
from poptorch.hardware import device_for
from poptorch.lowering.batching import Batching
from poptorch.lowering.outputs import Outputs, Returned
from poptorch.lowering.placement import place
from poptorch.lowering.random_state import RandomState
from poptorch.lowering.weights import Grouping, Weights
from poptorch.options import Options, translation
from poptorch.tracing import Traced, trace
from popxl import Chip, DeviceToHostStream, Profile
from popxl.errors import OutOfMemoryError
from popxl.extending import collector_paused, resolve_device
from popxl.utils import Array
from popxl_addons.trainer import MicroBatch, Step, StepPlan, StepSession

if TYPE_CHECKING:
    from poptorch.lowering.updates import Updates

_SYNTHETIC_DATA = (None, "zeros", "normal", "uniform")

_Reader = tuple[DeviceToHostStream, Callable[[Array], torch.Tensor]]


class Program:
    """Traces a module, and compiles the step that its options ask for. It reads no weight until it is attached.

    Args:
        module: What holds the weights.
        call: Runs the module on a list of tensors, and returns a list of tensors.
        inputs: The tensors of a whole call, by name.
        options: The executor's.
        updates: The optimiser, or None in inference.
        groupings: For each weight that differs between replicas, the arguments of `replicaGrouping`.

    Attributes:
        ir: The program.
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
    ) -> None:
        self.ir, self.updates, self._batching = translation.new_ir(options), updates, Batching(options)
        examples = {name: self._batching.example(name, t) for name, t in inputs.items()}
        self._weights = Weights(module, self.ir, groupings or {})
        self.weights = self._weights.tensors
        self.named_buffers = self._weights.buffers(options._popart.options.get("updatableNamedBuffers", ()))
        # The importer would keep PyTorch's groups under this option, which is there to change them.
        shared = self.ir.options
        is_strided, shared.groupNormStridedChannelGrouping = shared.groupNormStridedChannelGrouping, False
        with self._weights.as_on_one_replica():
            traced = trace(module, call, examples, options, updates is not None, self.ir)
        shared.groupNormStridedChannelGrouping = is_strided
        try:
            with as_poptorch_errors(), collector_paused():
                self._connect(self._compile(traced, options), inputs)
        except BaseException:
            traced.undo()
            raise

    def _compile(self, traced: Traced, options: Options) -> Outputs:
        updates, variables = self.updates, self._weights.declare(traced.model)
        outputs = Outputs(traced, options, variables, updates is not None)
        batch = MicroBatch.from_model(traced.model, variables)
        ipus = 1 + max((op.ipu for op in batch.graph.ops), default=0)
        self._device = resolve_device(device_for(options, ipus), ipus * options.replication_factor)
        outputs.name_in(batch)
        self._weights.check_writes(batch, options)
        written, placement = set(batch.updates), place(batch, options, updates is not None)
        self._random = RandomState(batch, options)
        with as_poptorch_errors(ValueError):
            plan = StepPlan(
                loss=traced.loss if updates else None,
                device_iterations=options.device_iterations,
                accumulation=options.Training.gradient_accumulation,
                mean_over="all",
                outputs=outputs.plan,
                synthetic_data=translation.numbered_choice(options, "syntheticDataMode", _SYNTHETIC_DATA),
                locations=self._random.on_chip(translation.locations(options)),
                overlapped_inputs=traced.overlapped_inputs,
                memory_proportions=options.available_memory_proportion,
                **placement,
                **(updates.plan_fields(self.ir) if updates else {}),
            )
        self.step = Step(batch, plan)
        self.changing = [name for name in variables if name in written or name in self.step.trained]
        try:
            self.session = StepSession(self.step, self._device)
        except OutOfMemoryError as error:
            advice = "To see what takes the memory, run the script with `popxl profile`."
            raise Error("\n".join([*error.findings, advice]), type=type(error).__name__) from None
        return outputs

    def _connect(self, outputs: Outputs, inputs: Mapping[str, torch.Tensor]) -> None:
        """Work out here all that a run would otherwise repeat."""
        step, batching, positions = self.step, self._batching, {name: n for n, name in enumerate(inputs)}

        def reader(returned: Returned) -> _Reader:
            output = step.outputs[returned.key]
            return output.stream, batching.joiner(output, returned)

        self._inputs = [(positions[name], s, batching.splitter(name, s)) for name, s in step.inputs.items()]
        self._results = [reader(returned) for returned in outputs.results]
        written = {} if step.plan.synthetic_data else outputs.written
        self._written = [(positions[name], *reader(returned)) for name, returned in written.items()]
        self._anchors = {short: reader(returned) for short, returned in outputs.anchors.items()}
        self._last: Mapping[DeviceToHostStream, Array] | None = None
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
        found = self.session.run({stream: split(tensors[index]) for index, stream, split in self._inputs})
        if self.step.plan.synthetic_data:
            found = {
                output.stream: self._batching.zeros(output.stream) for output in self.step.outputs.values()
            }
        if self._anchors:
            self._last = {stream: found[stream] for stream, _ in self._anchors.values()}
        written = {
            index: self._batching.by_group(join(found[stream]), tensors[index].shape)
            for index, stream, join in self._written
        }
        return [join(found[stream]) for stream, join in self._results], written

    def anchored(self, short_name: str) -> torch.Tensor:
        """An anchor's value in the last run."""
        require(short_name in self._anchors, f"there is no anchor {short_name!r}, only {list(self._anchors)}")
        if self._last is None:
            raise Error(f"the anchor {short_name!r} has no value until the model has been called")
        stream, join = self._anchors[short_name]
        return join(self._last[stream]).clone()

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
