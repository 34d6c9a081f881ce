"""The part of docs/onnx.md that counts the node tests. `python -m tests.importers.onnx.operator_table` rewrites it."""

import collections
import functools
import re
from pathlib import Path

import onnx

from popxl.importers.onnx import supported_operators
from tests.importers.onnx.node_cases import cases_by_operator, outcome_of

PAGE = Path(__file__).parents[3] / "docs" / "onnx.md"
_GENERATED = re.compile(r"(<!-- generated[^>]*-->\n).*(<!-- end -->)", re.S)
_VERDICTS = {
    "passed": "Pass at the case's own tolerance",
    "inexact": "Miss it, by at most 4 units in the last place of the largest result or of 1",
    "random": "Expect the draws of NumPy's generator",
    "refused": "Are refused with an error",
    "wrong": "Give a wrong value",
}


@functools.cache
def outcomes():
    """By operator and then by case."""
    return {
        name: {case.name: outcome_of(case) for case in cases} for name, cases in cases_by_operator().items()
    }


def tally(operators):
    return collections.Counter(
        each.verdict for name in operators for each in outcomes().get(name, {}).values()
    )


def _row(name, constants):
    counts = tally([name])
    passed = f"{counts['passed']} of {counts.total()}" if counts else ""
    return f"| {name} | {passed} | {', '.join(f'`{each}`' for each in constants)} |"


def current_page():
    supported = supported_operators()
    claimed, everything = tally(supported), tally(outcomes())
    schemas = [schema for schema in onnx.defs.get_all_schemas() if schema.domain in ("", "ai.onnx.ml")]
    others = sorted({f"{schema.domain}.{schema.name}".lstrip(".") for schema in schemas} - set(supported))
    lines = [
        f"Of the {everything.total()} node tests in onnx {onnx.__version__}, {everything['passed']} pass. "
        f"That is {claimed['passed'] / claimed.total():.1%} of the {claimed.total()} for the supported operators.",
        "",
        "| Cases that | Supported operators | All |",
        "|---|--:|--:|",
        *(f"| {text} | {claimed[verdict]} | {everything[verdict]} |" for verdict, text in _VERDICTS.items()),
        "",
        f"Not supported: {', '.join(others)}, and the domain `ai.onnx.preview.training`.",
        "",
        "| Operator | Cases passed | Inputs that must be known at import |",
        "|---|--:|---|",
        *(_row(name, constants) for name, constants in supported.items()),
    ]
    return _GENERATED.sub(
        lambda found: f"{found[1]}\n" + "\n".join(lines) + f"\n\n{found[2]}", PAGE.read_text()
    )


if __name__ == "__main__":
    PAGE.write_text(current_page())
