"""No IPU has bfloat16, and the model and the Poplar back end say so."""

import json

import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.errors import UnsupportedOpError
from tests.model.programs import estimate, keep, load, weight

NAMED = r"scale\b.*test_bfloat16\.py:\d+"
FIX = "float16 or float32"


def layer(dtype, size=512):
    return lambda: keep(ops.gelu(load(64, size, dtype=dtype) @ weight(size, size, dtype=dtype, name="scale")))


def test_the_estimate_is_that_of_float16_but_does_not_say_that_it_fits(tmp_path):
    profile, half = estimate(layer(popxl.bfloat16)), estimate(layer(popxl.float16))
    assert (profile.cycles, profile.ipus[0].peak_bytes) == (half.cycles, half.ipus[0].peak_bytes)
    assert half.fits and not half.needs_bfloat16
    assert profile.needs_bfloat16 and profile.ipus[0].fits and not profile.fits
    finding = profile.findings[0]
    assert (finding.topic, finding.severity) == ("dtype", "warning")
    assert f"scale, made at {finding.source}, is bfloat16[512, 512]" in finding.message
    assert "programs.py:" in finding.source and FIX in finding.message
    assert "It needs bfloat16" in profile.summary() and "It fits" not in profile.summary()
    profile.save_html(tmp_path / "report.html")
    assert "Needs bfloat16" in (tmp_path / "report.html").read_text()
    data = json.loads(json.dumps(profile.to_dict()))
    assert (data["format_version"], data["fits"], data.keys()) == (1, False, half.to_dict().keys())


def test_an_overflow_is_reported_too():
    summary = " ".join(estimate(layer(popxl.bfloat16, 30_000)).summary().split())
    assert "needs bfloat16, which the chip lacks, and does not fit" in summary


def scaling():
    ir = popxl.Ir()
    with ir.main_graph:
        scale = popxl.variable(np.array([1.5, -2, 2.0**100], ml_dtypes.bfloat16), name="scale")
        sink = popxl.d2h_stream((3,), popxl.float32)
        ops.host_store(sink, ops.cast(scale + scale, popxl.float32))
    return ir, sink


def test_a_session_on_the_model_warns_and_computes():
    ir, sink = scaling()
    with pytest.warns(RuntimeWarning, match=f"gc200 has no bfloat16.*{NAMED}.*{FIX}") as caught:
        session = popxl.Session(ir, "ipu_model", check_memory=False)
    assert [warning.filename for warning in caught] == [__file__]
    with session:
        np.testing.assert_array_equal(session.run()[sink], [3, -4, 2.0**101])


@pytest.mark.filterwarnings("error")
def test_a_session_on_the_cpu_does_not_warn():
    popxl.Session(scaling()[0], "cpu")


def test_the_poplar_back_end_refuses_it(tmp_path):
    with pytest.raises(UnsupportedOpError, match=f"(?s)no bfloat16.*{FIX}.*{NAMED}"):
        popxl.export_poplar(scaling()[0], tmp_path / "export")
    assert not (tmp_path / "export").exists()
