"""Writes the `tickets` sample: made-up support messages, each with one line of triage.

python examples/make_tickets.py > core/data/samples/tickets.jsonl
"""

import itertools
import json
import random

PROBLEMS = {
    "billing": [
        "I was charged twice this month",
        "my invoice shows the wrong amount",
        "I need a refund for my last payment",
        "my card was declined at checkout",
        "there is a fee on my bill that I never agreed to",
    ],
    "shipping": [
        "my parcel has not arrived",
        "the courier left my box at the wrong address",
        "my delivery is a week late",
        "the tracking number for my package does not work",
        "my order arrived with a crushed box",
    ],
    "account": [
        "I forgot my password",
        "I cannot log in to my account",
        "my account is locked",
        "I need to change the email on my profile",
        "the login code never reaches my phone",
    ],
    "technical": [
        "the app crashes when I open it",
        "the website shows an error on every page",
        "the app freezes after the update",
        "the export button does nothing",
        "the screen goes blank when I click save",
    ],
}
OPENINGS = ["Hi, ", "Hello, ", "Good morning, ", "Dear team, "]
ENDINGS = {
    "high": ["This is urgent!", "Please fix it right now!"],
    "low": ["No rush.", "Whenever you have time."],
}

rows = [
    {
        "messages": [
            {"role": "system", "content": "Triage the ticket."},
            {"role": "user", "content": f"{opening}{problem}. {ending}"},
            {"role": "assistant", "content": f"team: {team} | priority: {priority}"},
        ]
    }
    for team, priority in itertools.product(PROBLEMS, ENDINGS)
    for opening, problem, ending in itertools.product(OPENINGS, PROBLEMS[team], ENDINGS[priority])
]
random.Random(0).shuffle(rows)
for row in rows[:200]:
    print(json.dumps(row))
