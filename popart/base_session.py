"""What inference and training sessions share."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import popxl
from popart import model_files
from popart.compiled import Compiled
from popart.dataflow import DataFlow
from popart.enums import Instrumentation
from popart.external_weights import ExternalWeights
from popart.lowering.program import Objective, Program
from popart.lowering.settings import checked_settings
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.random_state import RandomState, Seeds, read_state, write_state
from popart.removed import no_attribute
from popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from popart.tensor_info import InputShapeInfo, TensorInfo
from popart.transfers import Transfers
from popart.weights import HostWeights
from popxl.errors import CoreError, RunError
from popxl.extending import DeviceInfo, DeviceType, collector_paused, progress_of, user_line
from popxl.importers.onnx import OnnxModel
from popxl.random_seed import two_uint32_to_uint64, uint64_to_two_uint32
from popxl.utils import Array


def check_type(name: str, value: Any, *kinds: type) -> None:
    """Refuse an argument that is of none of these classes of popart."""
    if not isinstance(value, kinds):
        raise TypeError(
            f"{name} must be a popart.{' or '.join(kind.__name__ for kind in kinds)}, not {value!r}"
        )


def _executable(filename: model_files.PathLike) -> Path:
    is_folder = Path(filename).is_dir() or str(filename).endswith("/")
    return Path(filename, "executable.onnx") if is_folder else Path(filename)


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
        check_type("dataFlow", dataFlow, DataFlow)
        check_type("deviceInfo", deviceInfo, DeviceInfo)
        check_type("inputShapeInfo", shapes, InputShapeInfo)
        check_type("patterns", patterns, Patterns)
        check_type("userOptions", options, SessionOptions)
        patterns.check()
        self.dataFlow, self.name = dataFlow, name
        self._settings = checked_settings(
            options, deviceInfo, dataFlow.batchesPerStep(), objective is not None
        )
        model = model_files.snapshot(fnModel)
        self._program = Program(model, shapes, dataFlow, objective, self._settings)
        self._transfers = Transfers(model, self._program, self._settings)
        self._weights = HostWeights(model, self._program.variables)
        self._external = ExternalWeights(model.proto)
        self._seeds = Seeds(self._program.step, from_clock=not self._program.has_own_seeds)
        self._random_state = self._state_in(model)  # which goes to the device once, with the weights
        self._compiled = Compiled(self.ir, deviceInfo, self._transfers, self._start)
        self._has_run = False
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
        """The number of replicas in this process."""
        return self._settings.replicas

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compile the program and, with `loadEngine`, attach the device.

        Without the option `compileEngine`, compiling waits until something needs it.

        Raises:
            OutOfMemoryException: The model cannot fit the IPUs.
        """
        if self._compiled.active is None and self._settings.options.compileEngine:
            self._compiled.activate(for_callbacks=False)
        self._compiled.is_prepared = True
        if loadEngine and self._settings.device.type is not DeviceType.OfflineIpu:
            self._settings.device.attach()

    def loadEngineAndConnectStreams(self) -> None:
        """As `prepareDevice`."""
        self.prepareDevice()

    def compileAndExport(self, filename: model_files.PathLike) -> None:
        """Compile without attaching, and write one file: the whole ONNX model, with the host copy of the weights.

        In a directory it is `executable.onnx`. Give it to `loadExecutable`, or make a session from it.
        """
        device = self._settings.device
        if device.type is DeviceType.IpuModel and not device.stands_in_for_hardware:
            raise CoreError("executables for the IPU model cannot be saved. Use createOfflineIPUDevice")
        self._compiled.compile(for_callbacks=False)
        proto = self._weights.model()
        model_files.embed(proto.graph.initializer)
        model_files.save(proto, _executable(filename))

    def loadExecutable(self, filename: model_files.PathLike) -> None:
        """Take the host copy from what `compileAndExport` wrote for this model. `prepareDevice` compiles again."""
        self._weights.restore(model_files.snapshot(_executable(filename)))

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
        check_type("stepio", stepio, PyStepIO, PyStepIOCallback)
        session, is_synthetic = self._compiled.consistent("run"), self._settings.is_synthetic
        self._settings.device.attach()
        if not is_synthetic:
            if self._awaits_weights:
                raise RunError("the weights are not on the device: call weightsFromHost before run")
            session = self._compiled.activate(for_callbacks=isinstance(stepio, PyStepIOCallback))
        if self._seeds.are_used:
            self._seeds.send(session)
        if is_synthetic:
            session.run()
        elif isinstance(stepio, PyStepIO):
            self._transfers.run_arrays(session, stepio)
        else:
            self._transfers.run_callbacks(session, stepio)
        self._has_run = True

    def weightsFromHost(self) -> None:
        """Copy the weights and the optimiser's state to the device."""
        session = self._compiled.prepared("weightsFromHost")
        if progress_of(session).fault is not None:
            session.weights_from_host()  # for the accumulators, which are not weights
        if not self._settings.is_synthetic:
            self._send(session)
        self._awaits_weights = False

    def weightsToHost(self, *, acceptPartial: bool = False) -> None:
        """Copy them back, from each group's first replica. With `acceptPartial`, even if they are half an update."""
        if acceptPartial:
            self._compiled.prepared("weightsToHost").weights_to_host(accept_partial=True)
        session = self._compiled.consistent("weightsToHost")
        if not self._settings.is_synthetic:
            self._weights.fetch(session)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fill arrays from the host copy, which `weightsToHost` refreshes. Ids that are not weights are skipped."""
        check_type("weightsIo", weightsIo, PyWeightsIO)
        self._weights.read(weightsIo.arrays)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Change the host copy, which `weightsFromHost` sends. Ids that are not weights are skipped."""
        check_type("weightsIo", weightsIo, PyWeightsIO)
        self._check_variable("writeWeights")
        self._weights.write(weightsIo.arrays)

    def resetHostWeights(
        self, modelProtoOrFilename: Any, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        """Take the host copy from a model's initializers. Call `weightsFromHost` next."""
        self._check_variable("resetHostWeights")
        model = model_files.snapshot(modelProtoOrFilename)
        state = self._state_in(model)
        self._weights.reset(model, ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._random_state = state
        self._awaits_weights = self._settings.training

    def modelToHost(self, path: model_files.PathLike) -> None:
        """Save the model with the device's weights and optimiser state. A session made from it resumes.

        It refreshes the host copy. Weights that `saveInitializersExternally` put in a file go back there, and
        their state after them. With stochastic rounding, the random state is saved too.
        """
        session = self._compiled.consistent("modelToHost")
        self.weightsToHost()
        proto = self._weights.model()
        write_state(proto, self._seeds.get(session) if self._seeds.rounds else None)
        with self._external.turn():
            self._external.mark(proto, self._program.owners)
            model_files.save(proto, path, with_external=True)

    def updateExternallySavedTensorLocations(
        self, fromLocation: model_files.PathLike, toLocation: model_files.PathLike
    ) -> None:
        """Copy a file of external weights to a new one, which `modelToHost` writes from then on."""
        self._external.move(fromLocation, toLocation)

    def setRandomSeed(self, seedValue: int) -> None:
        """Start random ops and stochastic rounding again from a uint64. Each replica's ops draw their own."""
        seed = two_uint32_to_uint64(*uint64_to_two_uint32(seedValue))  # checks the range
        if self._is_random("setRandomSeed"):
            self._seeds.set(self._compiled.prepared("setRandomSeed"), RandomState(seed, seed))
            self._random_state = None

    def getRandomSeed(self) -> int:
        """The uint64 from which `setRandomSeed` repeats the runs that follow. It is 0 if nothing is random."""
        if not self._is_random("getRandomSeed"):
            return 0
        return self._seeds.merged(self._compiled.prepared("getRandomSeed"))

    def getRNGState(self) -> list[int]:
        """The state of stochastic rounding and of the random ops, as four uint32."""
        state = self._seeds.get(self._with_rng_state("getRNGState"))
        return [word for seed in state for word in uint64_to_two_uint32(seed)]

    def setRNGState(self, rngValue: Sequence[int]) -> None:
        """Go on from what `getRNGState` gave."""
        session = self._with_rng_state("setRNGState")
        try:
            a, b, c, d = rngValue
            state = RandomState(two_uint32_to_uint64(a, b), two_uint32_to_uint64(c, d))
        except ValueError as error:
            raise RunError(f"setRNGState takes the four uint32 that getRNGState gives: {error}") from None
        self._seeds.set(session, state)
        self._random_state = None

    def profile(self) -> popxl.Profile:
        """What one run would need on IPUs. It runs nothing, and works for a model that does not fit."""
        if self._compiled.active is None:
            return popxl.estimate(self.ir, self._settings.device.chip)
        return self._compiled.active.profile()

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """The profile as text. It describes any one run, so there is nothing to reset."""
        return self.profile().summary()

    def getCycleCount(self, id: str = "") -> int:
        """The IPU model's estimate for a run. With `Instrumentation.Inner`, `"inner_0"` gives a micro-batch's share."""
        options = self._settings.options
        if not options.instrumentWithHardwareCycleCounter:
            raise RunError("getCycleCount needs the option instrumentWithHardwareCycleCounter = True")
        if not self._has_run:
            raise RunError("call run before getCycleCount")
        profile, kinds = self.profile(), options.hardwareInstrumentations
        counts = {"": profile.cycles} if Instrumentation.Outer in kinds else {}
        for ipu in range(len(profile.ipus)) if Instrumentation.Inner in kinds else ():
            counts[f"inner_{ipu}"] = profile.cycles // self._settings.micro_batches
        if id not in counts:
            raise RunError(f"there is no cycle counter {id!r}. hardwareInstrumentations gives {list(counts)}")
        return counts[id]

    if not TYPE_CHECKING:  # a type checker would take any name for a method

        def __getattr__(self, name):
            raise no_attribute("Session", name)

    def _is_random(self, action: str) -> bool:
        if not self._seeds.are_used:
            message = f"{action} has no effect, because nothing in the session is random"
            warnings.warn_explicit(message, RuntimeWarning, *user_line())
        return self._seeds.are_used

    def _with_rng_state(self, action: str) -> popxl.Session:
        if not self._settings.options.enableLoadAndOffloadRNGState:
            raise RunError(f"{action} needs the option enableLoadAndOffloadRNGState = True")
        return self._compiled.prepared(action)

    def _state_in(self, model: OnnxModel) -> RandomState | None:
        return read_state(model.proto) if self._seeds.rounds else None

    def _start(self, session: popxl.Session) -> None:
        """Give a newly compiled program its first values."""
        self._send(session)

    def _send(self, session: popxl.Session) -> None:
        self._weights.send(session)
        if self._random_state is not None:
            self._seeds.set(session, self._random_state)
            self._random_state = None

    def _check_variable(self, action: str) -> None:
        if not self._settings.training and self._settings.options.constantWeights:
            raise RunError(f"{action} cannot change constants. Make the session with constantWeights = False")
