"""One test makes all the checks, so that parallel workers do not each run every case."""

from popxl.importers.onnx import supported_operators
from tests.onnx_import.operator_table import PAGE, current_page, outcomes, tally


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
    assert PAGE.read_text() == current_page(), "run `python -m tests.onnx_import.operator_table`"
