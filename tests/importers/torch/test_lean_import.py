"""A library that PyTorch's tracer imports and never calls is left until something does."""

import sys

from popxl.importers.torch.tracing import lean_import


def test_the_library_is_imported_when_it_is_first_used(tmp_path, monkeypatch):
    (tmp_path / "heavy_graphs.py").write_text("class DiGraph: ...")
    (tmp_path / "uses_graphs.py").write_text(
        "import heavy_graphs as nx\ndef new() -> nx.DiGraph: return nx.DiGraph()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(lean_import, "_NAME", "heavy_graphs")
    monkeypatch.setattr(lean_import, "_ITS_USER", "uses_graphs")
    lean_import.defer_networkx.__wrapped__()
    assert "heavy_graphs" not in sys.modules
    assert type(sys.modules.pop("uses_graphs").new()) is sys.modules.pop("heavy_graphs").DiGraph
