"""The executor: a module, compiled once for one kind of call."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from poptorch import files
from poptorch._logging import logger
from poptorch.arguments import Arguments, CompiledCall
from poptorch.blocks import module_repr
from poptorch.enums import ConnectionType, OutputMode
from poptorch.errors import Error, as_poptorch_errors, require
from poptorch.executable import Executable
from poptorch.inspection import Inspection
from poptorch.lowering import Program
from poptorch.lowering.splitting import propose_split
from poptorch.lowering.updates import Updates
from poptorch.options import Options
from poptorch.weights import (
    DeviceCopy,
    Groupings,
    bring_back,
    direct_access,
    shallow_copy,
    trainer_of,
    unwrap,
    wrap,
)
from popxl.extending import PathLike
from popxl.importers.torch.splitting import ProposedSplit

__all__ = ["PoplarExecutor", "inferenceModel", "load", "trainingModel"]

_POPXL_ERRORS = as_poptorch_errors()


def inferenceModel(model: torch.nn.Module | PoplarExecutor, options: Options | None = None) -> PoplarExecutor:
    """Wrap a module for inference. The first call compiles it."""
    return PoplarExecutor(model, options, training=False)


def trainingModel(
    model: torch.nn.Module | PoplarExecutor,
    options: Options | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> PoplarExecutor:
    """Wrap a module whose `forward` computes a loss. Each call runs the forward pass, the backward pass and the update.

    The default optimiser is SGD with a learning rate of 0.01.
    """
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)


def load(filename: PathLike, edit_opts_fn: Callable[[Options], object] | None = None) -> PoplarExecutor:
    """The compiled executor that `save` wrote. `edit_opts_fn` may change its options first.

    The file holds pickles, which can run any code, so load only files that you trust.
    """
    return files.SavedExecutor(filename, with_model=True).executor(PoplarExecutor, edit_opts_fn)


class PoplarExecutor(Inspection):
    """Runs a module on the device. `inferenceModel` and `trainingModel` make one.

    Call it as you would the module. Attributes that it lacks are read from `model`.
    """

    def __init__(
        self,
        model: torch.nn.Module | PoplarExecutor,
        options: Options | None,
        training: bool,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        module = model.model if isinstance(model, PoplarExecutor) else model
        if not isinstance(module, torch.nn.Module):
            raise Error(f"the model must be a torch.nn.Module, not {type(module).__name__}")
        self._options = _own_options(options, training)
        self._model = shallow_copy(module)
        self._user_model = module if training else self._model
        self._groupings = Groupings(self._model)
        self._rng_state: list[int] | None = None  # from the last program, for the next
        self._updates: Updates | None = None
        if training:
            with self._wrapped():
                self._updates = Updates(optimizer, self._model, self._options)

    @property
    def model(self) -> torch.nn.Module:
        """The module itself in training, and a shallow copy of it in inference."""
        return self._user_model

    @property
    def options(self) -> Options:
        """A frozen copy of the options, with the output mode resolved."""
        return self._options

    @property
    def _optimizer(self) -> torch.optim.Optimizer | None:
        return self._updates.optimizer if self._updates else None

    @property
    def _executable_inputs(self) -> Arguments | None:
        return self._executable.call.arguments if self._executable else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_groupings" not in vars(self):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        value = getattr(self._user_model, name)
        if self._executable is None:
            self._groupings.offer(value)
        return value

    def __repr__(self) -> str:
        return module_repr(self._user_model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the model on all the micro-batches of these arguments. The first call compiles it."""
        executable = self._executable
        if executable is None or not executable.program.is_attached:
            self._check_online()
        with _POPXL_ERRORS:
            if executable is None:
                executable = self._compile(args, kwargs)
            start = perf_counter()
            tensors = executable.call.tensors_of(args, kwargs)
            while self._updates is not None and self._updates.before_run():
                executable = self._compile_again(executable)
            if not executable.program.is_attached:
                executable.weights.attach()
            return executable.run(tensors, start)

    @_POPXL_ERRORS
    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compile for arguments like these, and attach, without running."""
        if self._executable is None:
            self._compile(args, kwargs)
        else:
            logger.warning("compile() does nothing, since the executor is already compiled")

    @_POPXL_ERRORS
    def proposeSplit(self, ipus: int, /, *args: Any, **kwargs: Any) -> ProposedSplit:
        """Find the fastest split over so many IPUs that fits, for arguments like these, and print the lines to paste.

        Each trial is this executor's whole step. It compiles nothing, reads no weight and changes nothing.
        """
        call, groupings = CompiledCall(self._model, args, kwargs), self._groupings.by_name
        with direct_access(), as_poptorch_errors(ValueError):
            found = propose_split(
                self._model, call.trace, call.inputs, self._options, self._updates, groupings, ipus
            )
        print(found)
        return found

    def isCompiled(self) -> bool:
        """Whether there is a compiled program."""
        return self._executable is not None

    def isAttachedToDevice(self) -> bool:
        """Whether the program is on a device."""
        return self._executable is not None and self._executable.program.is_attached

    @_POPXL_ERRORS
    def attachToDevice(self) -> None:
        """Put the program on a device, with the module's weights. A call does this by itself."""
        if self._compiled("attachToDevice").program.is_attached:
            raise Error("the executor is already attached to a device")
        self._check_online()
        self._compiled("attachToDevice").weights.attach()

    @_POPXL_ERRORS
    def detachFromDevice(self) -> None:
        """Bring back the trained weights, the optimiser's state and the random state, and give up the device."""
        executable = self._compiled("detachFromDevice")
        if not executable.program.is_attached:
            raise Error("the executor is not attached to a device")
        self.copyWeightsToHostIfNeeded()
        executable.detach()

    @_POPXL_ERRORS
    def destroy(self) -> None:
        """Detach, drop the program and unwrap the module. The next call compiles afresh, for any arguments."""
        self.copyWeightsToHostIfNeeded()
        self._release()
        unwrap(self._user_model, self)

    def __del__(self) -> None:
        if "_updates" in vars(self) and not sys.is_finalizing():
            self._release()
            unwrap(self._user_model, self)

    def copyWeightsToHostIfNeeded(self) -> bool:
        """Bring back the trained weights if the module lacks them, and say whether it did."""
        return self._executable is not None and self._executable.weights.fetch_if_ahead()

    @_POPXL_ERRORS
    def copyWeightsToHost(self) -> None:
        """Overwrite the module's parameters and buffers with the device's."""
        executable = self._compiled("copyWeightsToHost")
        if executable.program.is_attached:
            executable.weights.fetch()

    @_POPXL_ERRORS
    def copyWeightsToDevice(self) -> None:
        """Upload the module's parameters and buffers as they stand. Training that was never read is given up."""
        executable = self._compiled("copyWeightsToDevice")
        if executable.program.is_attached:
            executable.weights.send()

    @_POPXL_ERRORS
    def copyNamedBuffersToDevice(self) -> None:
        """Upload just the buffers that were named in `Options.updatableNamedBuffers`."""
        executable = self._compiled("copyNamedBuffersToDevice")
        if not executable.program.named_buffers:
            raise Error("no buffers can be uploaded by name: list them with Options.updatableNamedBuffers")
        if executable.program.is_attached:
            executable.weights.send(executable.program.named_buffers)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load the module's parameters and buffers, and upload them."""
        self.copyWeightsToHostIfNeeded()
        keys = self._user_model.load_state_dict(state_dict, strict)
        if self.isAttachedToDevice():
            self.copyWeightsToDevice()
        return keys

    @_POPXL_ERRORS
    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Send an optimiser's current values to the device. It is cheap enough for every step."""
        if self._updates is None:
            raise Error("an inference executor has no optimiser")
        self._updates.set_optimizer(optimizer)

    @_POPXL_ERRORS
    def save(self, filename: PathLike, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Write a file for `load` or, without the module and optimiser of `export_model`, for `loadExecutable`.

        Given a directory, it writes `model.poptorch` there.
        """
        files.save(self, self._compiled("save"), filename, export_model, save_rng_state)

    def compileAndExport(
        self, filename: PathLike, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, and then `save`."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: PathLike) -> None:
        """Compile for the call in a saved file, and take its random state. The weights stay this executor's."""
        files.SavedExecutor(filename, with_model=False).load_into(self)

    @property
    def rng_state(self) -> list[int]:
        """The state of the device's random numbers, seed first. Assign it to repeat or resume a sequence."""
        return list(self._compiled("rng_state").program.rng_state)

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._compiled("rng_state").program.rng_state = state

    def __getstate__(self) -> dict[str, Any]:
        """A copy is not compiled."""
        kept = {name: value for name, value in vars(self).items() if name not in ("_executable", "_updates")}
        return kept | {"_optimizer": self._optimizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        optimizer = state.pop("_optimizer")
        vars(self).update(state, _updates=None)
        self._options._freeze()
        if optimizer is not None:
            with self._wrapped():
                self._updates = Updates(optimizer, self._model, self._options)

    def _is_offline(self) -> bool:
        return bool(self._options.connection_type == ConnectionType.Never)

    def _check_online(self) -> None:
        require(
            not self._is_offline(),
            "a model for an offline target (ConnectionType.Never) cannot attach or run. Use compile() instead",
        )

    @contextlib.contextmanager
    def _wrapped(self) -> Iterator[None]:
        """Become the module's trainer, unless the block fails."""
        was_wrapped = trainer_of(self._user_model) is self
        wrap(self._user_model, self)
        try:
            yield
        except BaseException:
            if not was_wrapped:
                unwrap(self._user_model, self)
            raise

    def _compile(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Executable:
        start, updates, this = perf_counter(), self._updates, weakref.ref(self)
        call = CompiledCall(self._model, args, kwargs)
        bring_back(self._model)
        self._groupings.withdraw()
        with self._wrapped() if updates else contextlib.nullcontext():
            program = Program(
                self._model, call.trace, call.inputs, self._options, updates, self._groupings.by_name
            )
            call.describe(call.arguments)  # again, since forward may have changed an object among them
            # The copy goes through the attribute, which the user may replace.
            weights = DeviceCopy(
                self._user_model,
                program,
                updates is not None,
                lambda: (live := this()) and live.copyWeightsToHost(),
            )
            executable = Executable(self._model, call, program, weights, perf_counter() - start)
            if self._rng_state is not None:
                program.rng_state = self._rng_state
            if not self._is_offline():
                weights.attach()
            if updates is not None:
                updates.connect(program.session)
            self._executable = executable
        return executable

    def _compile_again(self, old: Executable) -> Executable:
        """Make room for the state that the optimiser's new values need."""
        logger.info("compiling again, since the optimiser's new values need another program")
        self.copyWeightsToHostIfNeeded()
        self._release()
        with old.modes_restored():
            return self._compile(*old.call.as_made())

    def _release(self) -> None:
        """Drop the program, and keep all that it has learnt."""
        self._groupings.withdraw()
        if (executable := self._executable) is not None:
            with direct_access():
                executable.detach()
                if self._updates is not None:
                    self._updates.release()
                self._rng_state, self._executable = list(executable.program.rng_state), None


def _own_options(options: Options | None, training: bool) -> Options:
    if options is None:
        options = Options()
    if not isinstance(options, Options):
        raise Error(f"options must be a poptorch.Options, not {type(options).__name__}")
    if not training and options.Training.gradient_accumulation != 1:
        raise Error(
            f"inference needs a gradient accumulation of 1, not {options.Training.gradient_accumulation}"
        )
    options._freeze()
    own = options.clone()
    if own.defaultOutputMode():
        own.outputMode(OutputMode.Final if training else OutputMode.All)
    own._freeze()
    return own
