"""A small spec, and the error in a response, for tests of the API."""

SAMPLE = {"model": "owner/model", "data": {"train": {"sample": "tickets"}}}


def error_in(answer, status):
    assert answer.status_code == status, answer.text
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    return answer.json()["error"]
