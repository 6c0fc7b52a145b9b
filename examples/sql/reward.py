"""A reward that runs the model's SQL on SQLite, and compares its rows with the reference's.

It runs on your own machine: tunery train ... --grader sql=examples/sql/reward.py
"""

import re
import sqlite3
from collections import Counter
from contextlib import closing
from typing import Any

SHOP = """
CREATE TABLE products (name TEXT, color TEXT, price INTEGER, stock INTEGER);
INSERT INTO products VALUES
    ('lamp', 'red', 30, 4), ('desk', 'brown', 120, 2), ('chair', 'red', 45, 11),
    ('mug', 'blue', 8, 60), ('rug', 'green', 75, 7), ('shelf', 'brown', 55, 15),
    ('clock', 'blue', 22, 26), ('vase', 'green', 18, 35), ('sofa', 'blue', 400, 1);
"""
MOST_INSTRUCTIONS = 100_000


def rows_of(query: str) -> Counter[Any]:
    """Runs a query on a database of its own, since many calls run at once in several threads."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SHOP)
        # The model wrote the query, so it may only read, and only for a moment.
        reads = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action not in reads))
        database.set_progress_handler(lambda: 1, MOST_INSTRUCTIONS)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
        return Counter(database.execute(query))


def grade(answer: Any) -> float:
    """Gives 1 for the right rows, 0.3 for another query that runs, and 0.1 for one that fails."""
    query = re.search(r"\bSELECT\b[^;`]*", answer.text, re.IGNORECASE)
    if query is None:
        return 0.0
    try:
        rows = rows_of(query[0])
    except (sqlite3.Error, ValueError):  # a wrong query is the model's fault, and earns a score
        return 0.1
    return 1.0 if rows == rows_of(answer.reference) else 0.3
