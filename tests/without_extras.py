"""A pytest plugin for `make test-versions`: skips the tests that need more than popxl's core dependencies."""

import sys

import pytest

EXTRAS = {
    "huggingface_hub",
    "llvmlite",
    "mkdocs",
    "mpi4py",
    "onnx",
    "playwright",
    "scipy",
    "sklearn",
    "torch",
    "tokenizers",
    "transformers",
}


def _skip_for_missing_extra(report, call):
    error = call.excinfo.value if call and call.excinfo else None
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {error.name}")
            break
        error = error.__cause__
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.failed:  # pytest keeps the half-imported module, which would hide the cause from its importers
        sys.modules.pop(report.nodeid.removesuffix(".py").replace("/", "."), None)
    return _skip_for_missing_extra(report, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _skip_for_missing_extra((yield), call)
