import os
import subprocess
import sys

import _popxl_engine
import pytest

from popxl.backends.cpu.environment import configure_engine


def test_the_environment_chooses_the_instruction_set_and_threads():
    narrowest = _popxl_engine.supported_isas()[0]
    script = "import popxl, _popxl_engine; print(_popxl_engine.active_isa(), _popxl_engine.thread_count())"
    environment = {**os.environ, "POPXL_ISA": narrowest.upper(), "POPXL_NUM_THREADS": "3"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [narrowest, "3"]


def test_sources_without_an_engine_say_how_to_build_it():
    script = "import sys; sys.modules['_popxl_engine'] = None; import popxl"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert printed.endswith("build it with: pip install .\n")


@pytest.mark.parametrize(
    ("name", "value"), [("POPXL_ISA", "mmx"), ("POPXL_NUM_THREADS", "0"), ("POPXL_NUM_THREADS", "many")]
)
def test_a_bad_value_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'"):
        configure_engine()
