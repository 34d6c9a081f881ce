"""InferenceSession and TrainingSession."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

import popxl
from popart import model_files
from popart.dataflow import DataFlow
from popart.lowering.program import Objective, Program
from popart.lowering.settings import checked_settings
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.random_state import RandomState, read_state, write_state
from popart.removed import no_attribute, refuses_removed_keywords
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.transfers import Transfers
from popart.weights import HostWeights
from popxl.compiler import Numerics
from popxl.errors import CoreError, OutOfMemoryError, PartialRunError, RunError
from popxl.extending import DeviceInfo, DeviceType, collector_paused, progress_of, user_line
from popxl.importers.onnx import OnnxModel, load_model
from popxl.random_seed import uint64_to_two_uint32
from popxl.utils import Array


def _check_type(name: str, value: Any, *kinds: type) -> None:
    if not isinstance(value, kinds):
        raise TypeError(
            f"{name} must be a popart.{' or '.join(kind.__name__ for kind in kinds)}, not {value!r}"
        )


class Session:
    """What both kinds of session share. Weights have a host copy and a device copy.

    Attributes:
        dataFlow: The batches in a run, and the anchors.
        name: A label.
    """

    @collector_paused()
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None,
        patterns: Patterns | None,
        userOptions: SessionOptions | None,
        name: str,
        objective: Objective | None = None,
    ) -> None:
        if deviceInfo is None:
            raise CoreError("a session needs a deviceInfo, such as popart.DeviceManager().createCpuDevice()")
        shapes = InputShapeInfo() if inputShapeInfo is None else inputShapeInfo
        patterns = Patterns() if patterns is None else patterns
        options = SessionOptions() if userOptions is None else userOptions
        _check_type("dataFlow", dataFlow, DataFlow)
        _check_type("deviceInfo", deviceInfo, DeviceInfo)
        _check_type("inputShapeInfo", shapes, InputShapeInfo)
        _check_type("patterns", patterns, Patterns)
        _check_type("userOptions", options, SessionOptions)
        patterns.check()
        self.dataFlow, self.name = dataFlow, name
        self._settings = checked_settings(
            options, deviceInfo, dataFlow.batchesPerStep(), objective is not None
        )
        # A copy, which later changes to the user's object or files cannot reach.
        model = OnnxModel(model_files.self_contained(load_model(fnModel)))
        self._program = Program(model, shapes, dataFlow, objective, self._settings)
        self._transfers = Transfers(model, self._program, self._settings)
        self._weights = HostWeights(model, self._program.variables)
        self._rounds_at_random = Numerics.of(self.ir.options).stochastic_rounding
        self._random_state = self._state_in(model)  # which goes to the device once, with the weights
        self._compiled: dict[bool, popxl.Session] = {}  # by whether it pauses for callbacks
        self._active: popxl.Session | None = None  # the one that holds the latest values
        self._awaits_weights = objective is not None and bool(model.initializers)

    @property
    def ir(self) -> popxl.Ir:
        """The program, as popxl sees it."""
        return self._program.step.ir

    @property
    def accumulationFactor(self) -> int:
        """The micro-batches in a batch, on each replica."""
        return self._settings.accumulation

    @property
    def replicationFactor(self) -> int:
        """The number of replicas."""
        return self._settings.replicas

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile the program and, with `loadEngine`, attach the device.

        Raises:
            OutOfMemoryException: The model cannot fit the IPUs.
        """
        if self._active is None:
            self._activate(for_callbacks=False)
        if loadEngine and self._settings.device.type is not DeviceType.OfflineIpu:
            self._settings.device.attach()

    def loadEngineAndConnectStreams(self) -> None:
        """As `prepareDevice`."""
        self.prepareDevice()

    def initAnchorArrays(self) -> dict[str, Array]:
        """An array for each anchor, with the shape and dtype that a run fills."""
        outputs, specs = self._program.step.outputs, self._program.specs
        return {name: np.zeros(a.shape, specs[name].dtype.as_numpy()) for name, a in outputs.items()}

    def getInfo(self, id: str) -> TensorInfo:
        """The type of a tensor on the device, for one micro-batch on one replica."""
        if id not in self._program.specs:
            raise CoreError(
                f"the session has no tensor {id!r}. It computes only what its anchors and loss need"
            )
        return TensorInfo(self._program.specs[id].dtype, self._program.specs[id].shape)

    def run(self, stepio: PyStepIO | PyStepIOCallback, debugName: str = "") -> None:
        """Run one step, of `batchesPerStep` batches."""
        _check_type("stepio", stepio, PyStepIO, PyStepIOCallback)
        session = self._consistent("run")
        self._settings.device.attach()
        if self._settings.is_synthetic:
            session.run()
        elif self._awaits_weights:
            raise RunError("the weights are not on the device: call weightsFromHost before run")
        elif isinstance(stepio, PyStepIO):
            self._transfers.run_arrays(self._activate(for_callbacks=False), stepio)
        else:
            self._transfers.run_callbacks(self._activate(for_callbacks=True), stepio)

    def weightsFromHost(self) -> None:
        """Copy the weights and the optimiser's state to the device."""
        session = self._prepared("weightsFromHost")
        if progress_of(session).fault is not None:
            session.weights_from_host()  # for the seed and the accumulators, which are not weights
        if not self._settings.is_synthetic:
            self._send(session)
        self._awaits_weights = False

    def weightsToHost(self, *, acceptPartial: bool = False) -> None:
        """Copy them back, from the first replica. With `acceptPartial`, even if they are half an update."""
        if acceptPartial:
            self._prepared("weightsToHost").weights_to_host(accept_partial=True)
        session = self._consistent("weightsToHost")
        if not self._settings.is_synthetic:
            self._weights.fetch(session)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fill arrays from the host copy, which `weightsToHost` refreshes. Ids that are not weights are skipped."""
        _check_type("weightsIo", weightsIo, PyWeightsIO)
        self._weights.read(weightsIo.arrays)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Change the host copy, which `weightsFromHost` sends. Ids that are not weights are skipped."""
        _check_type("weightsIo", weightsIo, PyWeightsIO)
        self._check_variable("writeWeights")
        self._weights.write(weightsIo.arrays)

    def resetHostWeights(
        self, modelProtoOrFilename: Any, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        """Take the host copy from a model's initializers. Call `weightsFromHost` next."""
        self._check_variable("resetHostWeights")
        model = load_model(modelProtoOrFilename)
        state = self._state_in(model)
        self._weights.reset(model, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._random_state = state
        self._awaits_weights = self._settings.training

    def modelToHost(self, path: model_files.PathLike) -> None:
        """Save the model with the device's weights and optimiser state. A session made from it resumes.

        With stochastic rounding, the random state is saved too.
        """
        session = self._consistent("modelToHost")
        proto = self._weights.model_from(session)
        write_state(
            proto, RandomState.of(session, self._program.step.seed) if self._rounds_at_random else None
        )
        model_files.save(proto, path)

    def setRandomSeed(self, seedValue: int) -> None:
        """Start random ops and stochastic rounding again from a uint64. Each replica's ops draw their own."""
        session = self._prepared("setRandomSeed")
        uint64_to_two_uint32(seedValue)  # checks the range
        session.rounding_state, self._random_state = (seedValue, 0), None
        if self._program.step.seed is not None:
            seeds = popxl.create_seeds(seedValue, replicas=self._settings.replicas)
            session.write_variable_data(self._program.step.seed, seeds)
        elif not self._rounds_at_random:
            message = "setRandomSeed has no effect, because nothing in the session is random"
            warnings.warn_explicit(message, RuntimeWarning, *user_line())

    def profile(self) -> popxl.Profile:
        """What one run would need on IPUs. It runs nothing, and works for a model that does not fit."""
        if self._active is None:
            return popxl.estimate(self.ir, self._settings.device.chip)
        return self._active.profile()

    def getSummaryReport(self) -> str:
        """The profile as text."""
        return self.profile().summary()

    if not TYPE_CHECKING:  # a type checker would take any name for a method

        def __getattr__(self, name):
            raise no_attribute("Session", name)

    def _prepared(self, action: str) -> popxl.Session:
        if self._active is None:
            raise RunError(f"call prepareDevice before {action}")
        return self._active

    def _consistent(self, action: str) -> popxl.Session:
        session = self._prepared(action)
        if fault := progress_of(session).fault:
            raise PartialRunError(
                f"{action} is refused, because {fault}. Call weightsFromHost() to go back to the host copy, or "
                "weightsToHost(acceptPartial=True) to take the values as they are"
            )
        return session

    def _state_in(self, model: OnnxModel) -> RandomState | None:
        return read_state(model.proto) if self._rounds_at_random else None

    def _send(self, session: popxl.Session) -> None:
        self._weights.send(session)
        if self._random_state is not None:
            self._random_state.send(session, self._program.step.seed)
            self._random_state = None

    def _check_variable(self, action: str) -> None:
        if not self._settings.training and self._settings.options.constantWeights:
            raise RunError(f"{action} cannot change constants. Make the session with constantWeights = False")

    def _activate(self, for_callbacks: bool) -> popxl.Session:
        """The compiled program for one kind of step IO, with the latest values of the variables."""
        session, previous = self._compiled.get(for_callbacks), self._active
        if session is not None and session is previous:
            return session
        if previous is not None:
            previous.weights_to_host()
        if session is None:
            session = self._compiled[for_callbacks] = self._compile(for_callbacks)
        else:
            session.weights_from_host()
        if previous is None:
            self._send(session)
        else:
            session.rounding_state = previous.rounding_state
        self._active = session
        return session

    def _compile(self, for_callbacks: bool) -> popxl.Session:
        device = self._settings.device
        if device.type is not DeviceType.Ipu:
            # A simulated device of its own keeps this session's values while others detach the user's.
            kind = DeviceType.Cpu if device.type is DeviceType.Cpu else DeviceType.IpuModel
            device = DeviceInfo(kind, chip=device.chip, stands_in_for_hardware=device.stands_in_for_hardware)
        device.attach()
        try:
            return popxl.Session(
                self.ir,
                device,
                check_memory=not for_callbacks,
                on_transfer=self._transfers.on_transfer if for_callbacks else None,
                warn_unused_slots=False,  # an anchor need not be returned for every micro-batch
            )
        except OutOfMemoryError as error:
            advice = "To run it here anyway, use createCpuDevice()."
            raise OutOfMemoryError("\n".join([*error.findings, advice]), findings=error.findings) from None


class InferenceSession(Session):
    """Runs a model, which is given as bytes or a path, and returns its anchors."""

    @refuses_removed_keywords
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name)


class TrainingSession(Session):
    """Trains a model's initializers to lower `loss`, the id of a scalar."""

    @refuses_removed_keywords
    def __init__(
        self,
        fnModel: Any,
        dataFlow: DataFlow,
        loss: str,
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        if not isinstance(loss, str):
            raise CoreError(f"the loss must be the id of one scalar tensor, not {loss!r}")
        _check_type("optimizer", optimizer, Optimizer)
        self._optimizer = copy.deepcopy(optimizer)
        objective = Objective(loss, self._optimizer)
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name, objective
        )

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile the program, and upload the optimiser's values."""
        super().prepareDevice(loadEngine)
        self.updateOptimizerFromHost(self._optimizer)

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Change the hyperparameters that are not const, with no recompilation. All else must stay the same."""
        self._optimizer.check_replacement(optimizer)
        self._optimizer = copy.deepcopy(optimizer)
        if self._active is not None and self._program.updates is not None:
            self._program.updates.set(self._active, self._optimizer)
