import json
from pathlib import Path

import pytest

from tunery.errors import TuneryError
from tunery.local_paths import anchored, with_listed_sources, with_uploads

UPLOAD = "file-" + "0" * 24


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    files = {
        "a.jsonl": b'{"text": "a"}\n',
        "b[1].csv": b"text\nb\n",
        "docs/one.md": b"\xef\xbb\xbf# One\r\n\r\n| x, y |\r\n",
        "docs/deep/two.TXT": "zwei, größer\n".encode("utf-16"),
        "docs/empty.md": b"\n",
        "docs/build.py": b"pass",
        "docs/.git/notes.txt": b"hidden",
        "more/a.jsonl": b'{"text": "more"}\n',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sent(train, warnings=None, **data):
    """Returns the sources, with each upload's text in place of its id."""
    spec = {"data": {"train": train, **data}}
    warn = ([] if warnings is None else warnings).append
    return with_uploads(spec, Path.read_text, warn)["data"]["train"]


def test_each_text_file_in_a_folder_is_one_document_and_the_rest_are_named():
    warnings = []
    [source] = sent("docs", warnings)
    assert [json.loads(line) for line in source["file"].splitlines()] == [
        {"id": "deep/two.TXT", "text": "zwei, größer"},
        {"id": "one.md", "text": "# One\n\n| x, y |"},
    ]
    assert [warning.rpartition(": ")[2] for warning in warnings] == ["build.py", "empty.md"]


def test_tables_globs_and_remote_sources_keep_their_order_and_options():
    given = [{"file": "**/*.jsonl", "weight": 3}, "docs/one.md", "b[1].csv", "hub:x", UPLOAD]
    first, second, table, hub, upload, documents = sent(given, columns={"text": "t"})
    assert first == {"file": '{"text": "a"}\n', "weight": 3, "name": "a.jsonl"}
    assert second == {"file": '{"text": "more"}\n', "weight": 3, "name": "a.jsonl #1"}
    assert (table["name"], hub, upload) == ("b[1].csv", {"hub": "x"}, {"file": UPLOAD})
    assert (documents["name"], documents["columns"]) == ("one.md", {})


def test_one_file_is_uploaded_as_it_is():
    assert sent("a.jsonl") == '{"text": "a"}\n'


def test_a_format_keeps_text_files_apart(folder):
    [source] = sent("docs/*.py", format="text")
    assert source == {"file": "pass", "name": "build.py"}
    assert sent(["docs/empty.md"], format="lines")[0]["file"] == "\n"


def test_listing_twice_changes_nothing_and_paths_follow_the_specs_folder(folder):
    spec = anchored({"data": {"train": ["*.jsonl", "../docs/deep"]}}, folder / "more")
    listed = with_listed_sources(spec)
    assert listed["data"]["train"][0] == {"file": str(folder / "more/a.jsonl")}
    assert with_listed_sources(listed) == listed


def test_a_document_in_a_code_page_needs_its_encoding(folder):
    (folder / "old.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(TuneryError, match="old.txt is not UTF-8.*`encoding`"):
        sent(["old.txt"])
    [source] = sent([{"file": "old.txt", "encoding": "cp1252"}])
    assert (json.loads(source["file"])["text"], source["encoding"]) == ("café", "utf-8")


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("*.parquet", "no file matches"),
        (["a.jsonl", "absent.csv"], "there is no file .*absent.csv"),
        (["a.jsonl", "absent.md"], "absent.md cannot be read"),
        (["a.jsonl", "*.jsonl"], "given twice"),
        (["docs/empty.md"], "is empty"),
    ],
)
def test_files_that_cannot_be_used_are_refused(given, problem):
    with pytest.raises(TuneryError, match=problem):
        sent(given)


def test_a_folder_with_a_held_out_file_is_not_trained_on_whole(folder):
    for name in ("train.jsonl", "test.jsonl"):
        (folder / "more" / name).write_text('{"text": "x"}\n')
    with pytest.raises(TuneryError, match="test.jsonl, which looks held out"):
        sent("more")


def test_a_folder_of_text_with_a_held_out_file_is_refused_too(folder):
    for name in ("training.md", "test.md", "training notes.txt", "dev setup.txt"):
        (folder / "docs" / name).write_text("x")
    assert len(sent("docs")) == 1
    for name in ("wiki.train.txt", "wiki.valid.txt"):
        (folder / "docs" / name).write_text("x")
    with pytest.raises(TuneryError, match="wiki.valid.txt, which looks held out"):
        sent("docs")


def test_an_encoding_spares_the_documents_that_are_unicode(folder):
    for name in ("cp1252", "utf-16", "utf-8", "utf-8-sig"):
        (folder / "more" / f"{name}.txt").write_bytes("café".encode(name))
    [source] = sent("more/*.txt", encoding="cp1252")
    assert [json.loads(line)["text"] for line in source["file"].splitlines()] == ["café"] * 4


def test_documents_with_screenshots_and_one_table_are_no_image_data(folder):
    (folder / "docs/shot.png").write_bytes(b"png")
    (folder / "docs/faq.csv").write_text("prompt,completion\na,b\n")
    assert [source["name"] for source in sent("docs")] == ["faq.csv", "3 documents in docs"]
    (folder / "docs/faq.csv").write_text("prompt,image\na,shot.png\n")
    assert with_listed_sources({"data": {"train": "docs"}})["data"]["train"] == str(folder / "docs")


def test_a_linked_folder_is_named_and_a_lock_file_is_no_source(folder):
    (folder / "more/linked").symlink_to(folder / "docs")
    warnings = []
    assert len(sent("more", warnings)) == 1 and warnings[0].endswith("(1): linked")
    (folder / "~$b.csv").write_bytes(b"lock")
    assert [source["name"] for source in sent("*.csv")] == ["b[1].csv"]
