import logging

import pytest
import torch

# pytest gives a handler to each logger that does not propagate, and a handler on this one slows export down.
logging.getLogger("torch.__trace").propagate = True
logging.getLogger("torch.__trace").setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
