"""Several files on the command line, against the real service."""

import re
import shlex

import pytest

from tests.support.tiny import echo_rows, jsonl


@pytest.mark.further
@pytest.mark.xdist_group("sqlite")
@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_tables_and_a_folder_train_as_one_mix(tunery, service, tiny, tmp_path):
    (tmp_path / "notes").mkdir()
    for number in range(12):
        (tmp_path / f"notes/{number}.md").write_text(f"# Red {number}\n\nblue, bird\n")
    (tmp_path / "echo.jsonl").write_bytes(jsonl(echo_rows(40)))
    labelled = "".join(f"red bird {n},{'ab'[n % 2]}\n" for n in range(30))
    (tmp_path / "table.csv").write_text("text,label\n" + labelled)
    train = ["train", tiny(), "notes", "*.jsonl", "table.csv", "--max-steps", 2]

    offer = tunery(*train, code=1).err
    mapping = shlex.split(re.search(r"To train it to answer, add: (.*)", offer)[1])
    said = tunery(*train, *mapping, "--set", "data.train.0.weight=2").out
    assert re.search(r"data.train.0 +echo.jsonl +40 of 40 +2 +72 +4 ", said), said
    assert "12 documents in notes" in said and "table.csv: exact_match" in said

    job = service.get(f"/jobs/{re.search(r'job-[0-9a-f]+', said)[0]}")
    assert [source["read"] for source in job["plan"]["sources"]] == [40, 30, 12]
    reported = service.get(f"/jobs/{job['id']}/report")["sources"]
    assert [source["held_out"]["rows"] for source in reported] == [4, 3, 1]
    again = service.succeed(service.post(f"/jobs/{job['id']}/evaluate", json={})["id"])
    for ours, first in zip(
        service.get(f"/jobs/{again['id']}/report")["sources"], reported, strict=True
    ):
        assert ours["held_out"]["after"] == pytest.approx(first["held_out"]["after"], rel=1e-4)

    files = [source["file"] for source in job["spec"]["data"]["train"]]
    predicted = tunery(
        "predict", job["id"], files[0], files[0], "--set", "data.max_rows=2", "--json"
    )
    assert predicted.lines
    assert job["id"] in tunery("files", "delete", files[1]).err
