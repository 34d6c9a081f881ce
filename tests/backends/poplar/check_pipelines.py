"""An interleaved pipeline gives on "ipu_hw" what it gives on the CPU engine. Name this file to run it."""

import numpy as np
import pytest

from popxl_addons.optimizers import SGD
from popxl_addons.trainer import Step, StepPlan, StepSession
from tests.backends.poplar.test_programs import CLOSE
from tests.popxl_addons.stepping import layers

pytestmark = pytest.mark.usefixtures("sdk")


def test_an_interleaved_pipeline_with_overlapped_transfers_trains_alike():
    def train(device):
        pipeline = {"pipelined": True, "schedule": "interleaved", "overlap_io": True, "accumulation": 6}
        plan = StepPlan(loss="loss", optimizer=lambda w: SGD(w, lr=0.01), **pipeline)
        with StepSession(Step(layers((0, 1)), plan), device) as session:
            return (
                session(np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32))
                | session.weights()
            )

    found = train("ipu_hw")
    for name, expected in train("cpu").items():
        np.testing.assert_allclose(found[name], expected, **CLOSE)
