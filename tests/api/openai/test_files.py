"""Files through the official client."""

import openai
import pytest

from tests.support.chat_api import client_of

pytestmark = pytest.mark.xdist_group("requests")


def test_a_file_is_created_awaited_read_and_deleted(api):
    files = client_of(api).files
    file = files.create(file=("rows.jsonl", b'{"a": 1}\n'), purpose="fine-tune")
    assert (file.filename, file.bytes, file.purpose) == ("rows.jsonl", 9, "fine-tune")
    assert files.wait_for_processing(file.id).status == "processed"
    assert files.retrieve(file.id) == file and files.content(file.id).text == '{"a": 1}\n'
    assert files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        files.retrieve(file.id)


def test_files_are_listed_whole_or_by_pages_in_either_order(api):
    files = client_of(api.as_new_user("lister")).files
    purposes = ["fine-tune"] * 21 + ["user_data"]
    made = [files.create(file=b"x", purpose=purpose).id for purpose in purposes]

    def own(listed):  # other tests share files with everyone
        return [file.id for file in listed if file.owner == "lister"]

    assert own(files.list().data) == own(files.list(limit=5)) == made[::-1]
    assert own(files.list(limit=5, order="asc", purpose="fine-tune")) == made[:-1]


def test_an_expiry_is_refused_by_name(api):
    expiry = {"anchor": "created_at", "seconds": 3600}
    with pytest.raises(openai.UnprocessableEntityError, match="do not expire") as refusal:
        client_of(api).files.create(file=b"x", purpose="fine-tune", expires_after=expiry)
    assert refusal.value.param == "expires_after"
