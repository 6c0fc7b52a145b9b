"""Tables on a terminal and in a pipe."""

import pytest
from rich.cells import cell_len

from tunery.commands import output, tables

HEADER = ["ID", "NAME", "OWNER", "WHY"]
WHY = "It waits for a device, which another job holds: see /a/long/path-that/must-stay-whole"
ROWS = [[f"job-{n}", f"券{'a long name ' * 4}r={n}", "ada", WHY] for n in (8, 32)]


@pytest.fixture
def shown(monkeypatch, capsys):
    def show(columns, is_terminal=True):
        monkeypatch.setattr(output, "is_json", False)
        monkeypatch.setattr(tables, "is_terminal", lambda _: is_terminal)
        monkeypatch.setenv("COLUMNS", str(columns))
        tables.table(HEADER, ROWS, spare=["OWNER"])
        return capsys.readouterr().out

    return show


def test_in_a_pipe_and_on_a_wide_terminal_every_cell_is_whole(shown):
    assert shown(20, is_terminal=False) == shown(200)
    for line, row in zip(shown(200).splitlines(), [HEADER, *ROWS], strict=True):
        assert all(cell in line for cell in row)


@pytest.mark.parametrize("columns", [80, 110])
def test_a_table_fits_the_terminal_and_its_names_keep_their_ends(shown, columns):
    text = shown(columns).replace("/a/long/path-that/must-stay-whole", "PATH")
    assert max(map(cell_len, text.splitlines())) <= columns
    assert text.count("PATH") == text.count("ada") == 2 and "r=8 " in text and "r=32 " in text


def test_a_narrow_terminal_loses_only_spare_columns(shown):
    for columns in (1, 60):
        assert shown(columns).split()[:3] == ["ID", "NAME", "WHY"] and "job-32" in shown(columns)
