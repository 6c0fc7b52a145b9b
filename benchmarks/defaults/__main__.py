"""The default learning rate against the best one, on SmolLM2-135M and -360M-Instruct.

    python -m benchmarks.defaults [--data FOLDER] [--results FILE]

Prints the fitted exponents and the table from the stored results. With --data it first trains
whatever the results lack, so a run that was interrupted goes on where it stopped. The folder holds
banking77_train.csv (PolyAI), wikisql_text_train.jsonl (Salesforce's WikiSQL, as in mlx-examples),
and alpaca_short_rasbt.json and pref_alpaca_rasbt.json (from Sebastian Raschka's LLMs-from-scratch).

A run has 12 steps of 4 rows with the default LoRA, unless the table says otherwise, and is judged
on 32 held-out rows. A figure marked ~ is interpolated between the two nearest rates.
"""

import argparse
from pathlib import Path

from benchmarks.defaults.fit import default_rate, exponents, table
from benchmarks.defaults.trials import Setting, Trials

FITTED = [
    Setting("intents"),
    Setting("intents", model="360M"),
    Setting("intents", steps=48),
    Setting("intents", batch=1),
    Setting("intents", alpha=4),
    Setting("intents", rank=0),
    Setting("instructions"),
    Setting("dates"),
    Setting("sums"),
    Setting("sums", model="360M"),
    Setting("politeness"),
    Setting("copies", steps=8, batch=2),
    Setting("copies", model="360M", steps=8, batch=2),
]
HELD_OUT = [Setting("sql")]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results.jsonl"))
    arguments = parser.parse_args()
    trials = Trials(arguments.results, arguments.data)
    if arguments.data:
        for setting in FITTED:
            trials.search(setting, default_rate(setting))
        for setting in HELD_OUT:
            trials.loss(setting, default_rate(setting))
            trials.search(setting, default_rate(setting))
    fitted = exponents(trials, FITTED)
    print("Exponents:", ", ".join(f"{name} {value:+.2f}" for name, value in fitted.items()))
    for title, settings in (("Used for fitting", FITTED), ("Kept out of the fit", HELD_OUT)):
        print(f"\n{title}:\n", *table(trials, settings), sep="\n")


if __name__ == "__main__":
    main()
