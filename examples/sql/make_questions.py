"""Prints questions about the table in reward.py as JSON lines, each with its SQL."""

import json
import random
from collections.abc import Iterator

ASK = "Table: products(name, color, price, stock). Reply with one SQL query only.\n"
WANTED = {
    "List the names of the products": "name",
    "Count the products": "COUNT(*)",
    "Find the highest price among the products": "MAX(price)",
    "Find the total stock of the products": "SUM(stock)",
}


def conditions() -> Iterator[tuple[str, str]]:
    for color in ("red", "brown", "blue", "green"):
        yield f"whose color is {color}", f"color = '{color}'"
    for column in ("price", "stock"):
        for limit in range(10, 60, 5):
            yield f"whose {column} is above {limit}", f"{column} > {limit}"
            yield f"whose {column} is below {limit}", f"{column} < {limit}"


def questions() -> list[dict[str, str]]:
    rows = [
        {
            "prompt": f"{ASK}{wish} {words}.",
            "completion": f"SELECT {selected} FROM products WHERE {condition};",
        }
        for wish, selected in WANTED.items()
        for words, condition in conditions()
    ]
    random.Random(0).shuffle(rows)
    return rows


if __name__ == "__main__":
    for row in questions():
        print(json.dumps(row))
