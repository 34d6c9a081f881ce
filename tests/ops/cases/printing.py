from popxl import ops
from tests.ops.table import OTHER_DTYPES, Case, Reject

CASES = [
    Case(
        ops.print_tensor,
        lambda t: t,
        [(3, 5)],
        kwargs={"print_self": print_self, "print_gradient": True},
        name="aloud" if print_self else "silent",
        also=OTHER_DTYPES,
        exact=True,
        saves=0,
        rejects=[
            Reject(KeyError, float_format="short"),
            Reject(ValueError, separator=", "),
            Reject(ValueError, open_bracket=""),
            Reject(ValueError, close_bracket=None),
            Reject(ValueError, digits=-1),
            Reject(TypeError, edge_items=1.5),
            Reject(TypeError, title=3),
        ],
    )
    for print_self in (True, False)
]
