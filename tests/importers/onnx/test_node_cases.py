"""One test makes all the checks, so that parallel workers do not each run every case."""

import re

from popxl.importers.onnx import supported_operators
from tests.importers.onnx.operator_table import PAGE, current_page, outcomes, tally


def test_no_case_is_wrong_nearly_all_pass_and_the_page_says_so():
    wrong = {
        name: outcome.detail
        for cases in outcomes().values()
        for name, outcome in cases.items()
        if outcome.verdict == "wrong"
    }
    assert wrong == {}
    claimed = tally(supported_operators())
    assert claimed.total() > 2000
    assert claimed["passed"] >= 0.95 * claimed.total()
    assert [
        name for name in outcomes() if name not in supported_operators() and tally([name])["passed"]
    ] == []
    # The expected values come from this machine's NumPy, so a few cases on the edge of their tolerance can flip.
    written, current = PAGE.read_text(), current_page()
    advice = "run `python -m tests.importers.onnx.operator_table`"
    assert re.sub(r"\d+", "", written) == re.sub(r"\d+", "", current), advice
    assert abs(int(re.search(r"(\d+) pass\.", written)[1]) - claimed["passed"]) <= 10, advice
