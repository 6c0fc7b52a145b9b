"""The benchmark's results, as Markdown."""

from statistics import mean, median

from benchmarks.speed.race import DEFAULTS, ON_TORCH, TUNERY, Race

GIB = 2**30


def details(race: Race) -> str:
    """Returns the table of one row's contenders."""
    plan, ours = race.task.plan, race.steps[TUNERY]
    budget = plan.spec.training.micro_batch_tokens
    lines = [
        f"## {race.case.title}\n",
        f"A batch of {race.case.batch_size} in {plan.dtype}, in passes of up to {budget} "
        f"tokens. Timed steps: {race.case.timed_steps}. Tunery reaches {_share(race):.0%} "
        f"of the fastest product's {median(race.rates) / 1e9:.0f} GFLOP/s. Its memory estimate / "
        f"peak is {plan.memory_bytes / ours[-1].peak_bytes:.2f}.",
    ]
    if race.trials:
        trials = "; ".join(f"{size}: {seconds:.2f} s" for size, seconds in race.trials.items())
        lines.append(f"TRL's trials, by micro-batch size: {trials}.")
    lines += [
        "\n| | s a step | Time / Tunery's (range) | Peak GiB | Peak / Tunery's | Mean loss "
        "| Mean sampled tokens |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, steps in race.steps.items():
        lengths = [step.metrics.get("completion_tokens") for step in race.timed(steps)]
        cells = [
            name,
            f"{median(step.seconds for step in race.timed(steps)):.2f}",
            _with_range(_ratios(race, name)),
            f"{steps[-1].peak_bytes / GIB:.2f}",
            f"{steps[-1].peak_bytes / ours[-1].peak_bytes:.2f}",
            f"{mean(step.metrics['loss'] for step in steps):.4f}",
            f"{mean(lengths):.0f}" if all(lengths) else "",
        ]
        lines.append(_row(cells))
    return "\n".join(lines)


def summary(races: list[Race]) -> str:
    """Returns one line for each row. The two factors multiply to the ratio against TRL."""
    lines = [
        "## Against TRL at its best\n",
        "| | TRL's time / Tunery's (range) | From the kernel | From the rest "
        "| Peak GiB: Tunery / TRL | Share of the fastest product |",
        "|---|---|---|---|---|---|",
    ]
    for race in races:
        tuned = [name for name in race.steps if name not in (TUNERY, ON_TORCH, DEFAULTS)]
        best = min(tuned, key=lambda name, race=race: median(_ratios(race, name)))
        kernel = median(_ratios(race, ON_TORCH)) if ON_TORCH in race.steps else 1.0
        cells = [
            race.case.title,
            _with_range(_ratios(race, best)),
            f"{kernel:.2f}" if ON_TORCH in race.steps else "1 (torch's own)",
            f"{median(_ratios(race, best)) / kernel:.2f}",
            " / ".join(f"{race.steps[name][-1].peak_bytes / GIB:.2f}" for name in (TUNERY, best)),
            f"{_share(race):.0%}",
        ]
        lines.append(_row(cells))
    return "\n".join(lines)


def _ratios(race: Race, name: str) -> list[float]:
    pairs = zip(race.steps[name], race.steps[TUNERY], strict=True)
    return race.timed([theirs.seconds / ours.seconds for theirs, ours in pairs])


def _share(race: Race) -> float:
    each = zip(race.operations, race.steps[TUNERY], race.rates, strict=True)
    return median(race.timed([operations / step.seconds / rate for operations, step, rate in each]))


def _with_range(ratios: list[float]) -> str:
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{median(ratios):.2f}{spread}"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
