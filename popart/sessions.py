"""InferenceSession and TrainingSession."""

from __future__ import annotations

import copy
from typing import Any

import popxl
from popart.base_session import Session, check_type
from popart.dataflow import DataFlow
from popart.lowering.program import Objective
from popart.optimizers import Optimizer
from popart.options import SessionOptions
from popart.patterns import Patterns
from popart.removed import refuses_removed_keywords
from popart.tensor_info import InputShapeInfo
from popxl.errors import CoreError
from popxl.extending import DeviceInfo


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
        check_type("optimizer", optimizer, Optimizer)
        self._optimizer = copy.deepcopy(optimizer)
        objective = Objective(loss, self._optimizer)
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name, objective
        )

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Change the hyperparameters that are not const, with no recompilation. All else must stay the same."""
        self._optimizer.check_replacement(optimizer)
        if self._compiled.active is not None:
            self._send_optimizer(self._compiled.active, optimizer)
        self._optimizer = copy.deepcopy(optimizer)

    def _start(self, session: popxl.Session) -> None:
        super()._start(session)
        self._send_optimizer(session, self._optimizer)

    def _send_optimizer(self, session: popxl.Session, optimizer: Optimizer) -> None:
        assert self._program.updates is not None
        self._program.updates.set(session, optimizer)
