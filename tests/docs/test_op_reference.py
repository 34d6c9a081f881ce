from tests.docs.op_reference import PAGE, op_reference, public_ops


def test_the_page_is_current():
    assert PAGE.read_text() == op_reference(), "run `python -m tests.docs.op_reference`"


def test_every_op_is_described():
    assert [name for name, function in public_ops() if not function.__doc__] == []
