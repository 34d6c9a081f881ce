from tests.distributed.launching import HERE, popxl_run, reports
from tests.distributed.saving import build, values_of


def test_each_instance_gets_its_own_values_back(tmp_path):
    with build(4) as session:
        session.run()
        session.save_checkpoint(tmp_path / "one process")
        session.run()
    whole = values_of(session)
    assert whole["each of a pair"] == [10, 12, 24, 26]

    job = popxl_run(2, 4, HERE / "saving.py", tmp_path)
    assert job.returncode == 0, job.stderr
    for own, report in zip([slice(0, 2), slice(2, 4)], reports(tmp_path), strict=True):
        wanted = {key: value[own] if key.startswith("each") else value for key, value in whole.items()}
        for way in ("own", "together", "afterwards", "one process", "weights"):
            assert report[way] == wanted, way
        assert report["own rows"] == wanted["each"]
        assert "Save on all instances" in report["alone"]
        assert "replicas of one instance only" in report["instance 0's rows"]

    with build(4) as session:
        session.load_checkpoint(tmp_path / "afterwards", "error")
        session.run()
    assert values_of(session) == whole
