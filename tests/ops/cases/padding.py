import functools

import numpy as np
import torch

from popxl import ops
from popxl.errors import ShapeError
from tests.ops.oracles import MOVED, rearranged
from tests.ops.table import Case, Reject

padded = functools.partial(Case, ops.pad, inputs=[(2, 3)], exact=True, saves=0)

CASES = [
    padded(
        lambda t: torch.nn.functional.pad(t, (0, 3, 1, 2)),
        kwargs={"pad_width": [(1, 2), (0, 3)]},
        also=MOVED,
        rejects=[
            Reject(ValueError, pad_width=-1),
            Reject(ValueError, pad_width=[]),
            Reject(ValueError, pad_width=(1, 2, 3)),
            Reject(ValueError, pad_width=[(1, 1)] * 3),
            Reject(TypeError, pad_width=1.5),
            Reject(ValueError, mode="mean"),
            Reject(ValueError, dtype="uint8", constant_values=-1),
            Reject(ShapeError, [(0, 3)], mode="edge"),
        ],
    ),
    padded(
        lambda t: torch.nn.functional.pad(t, (2, 2, 2, 2), value=-7),
        kwargs={"pad_width": 2, "constant_values": -7},
        name="filled",
        also=["int8"],
    ),
    padded(torch.clone, inputs=[()], kwargs={"pad_width": []}, twice=False),
    *[
        padded(
            rearranged(functools.partial(np.pad, pad_width=(1, 4), mode=mode)),
            kwargs={"pad_width": (1, 4), "mode": mode},
            name=mode,
            twice=False,
        )
        for mode in ("edge", "reflect", "symmetric", "wrap")
    ],
]
