"""Tools for an agent: the model must look up facts that it cannot know.

Run this file to write `orders.jsonl`. docs/guides/agents.md shows how to train on it.
"""

import json
import random
from pathlib import Path

_draw = random.Random(0)
STOCK = {item: _draw.randrange(100) for item in ("bolts", "hinges", "nails", "screws", "washers")}
ORDERS = {number: _draw.choice(list(STOCK)) for number in range(1000, 1400)}


def ordered_item(order: int) -> str:
    """Returns the item that an order is for.

    Args:
        order: The order's number.
    """
    return ORDERS[order]


def stock(item: str) -> int:
    """Returns how many of an item are in the warehouse.

    Args:
        item: The item's name.
    """
    if item not in STOCK:
        raise ValueError(f"There is no item {item!r}.")  # The model reads this, and can try again.
    return STOCK[item]


TOOLS = [ordered_item, stock]

if __name__ == "__main__":
    rows = (
        {"question": f"How many do we have of the item in order {order}?", "answer": STOCK[item]}
        for order, item in ORDERS.items()
    )
    Path("orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
