from tests.support.query_work import count_instructions


def test_polling_listing_and_claiming_do_no_more_work_for_a_longer_history(tmp_path):
    few, many = (count_instructions(tmp_path / f"{n}", n, metrics=2) for n in (1000, 10_000))
    assert {name: (few[name], many[name]) for name in few if many[name] >= 1.5 * few[name]} == {}
