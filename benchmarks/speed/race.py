"""Running one row of the table: finding TRL's best micro-batch size, and then the race itself."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.speed.arithmetic import matmul_rates, needed_operations
from benchmarks.speed.cases import Case
from benchmarks.speed.contenders import run_trl, run_tunery, try_trl
from benchmarks.speed.turns import Contender, Step
from core.engine.kernel_choice import KernelChoice, choice_of_box
from core.protocol.tasks import JobTask

TUNERY, ON_TORCH, DEFAULTS = "Tunery", "Tunery on torch's own kernel", "TRL at its defaults"


@dataclass
class Race:
    case: Case
    task: JobTask
    trials: dict[int, float] = field(default_factory=dict)  # seconds, by micro-batch size
    steps: dict[str, list[Step]] = field(default_factory=dict)  # by contender
    rates: list[float] = field(default_factory=list)  # the best matmul rate, measured at each step
    operations: list[float] = field(default_factory=list)

    def timed(self, of_each_step: list[Any]) -> list[Any]:
        """Returns the timed steps' values, without the warm-up step if there was one."""
        return of_each_step[-self.case.timed_steps :]


def trl_label(micro_batch: int) -> str:
    return f"TRL, micro-batches of {micro_batch}"


def run_race(case: Case, task: JobTask, given_sizes: list[int] | None, has_defaults: bool) -> Race:
    """Races TRL at each of the given sizes, or else at the one that is fastest in a trial."""
    race, plan = Race(case, task), task.plan
    sizes = [size for size in given_sizes or [] if case.sequences % size == 0]
    if not sizes:
        race.trials = _trials(case, task)
        sizes = [min(race.trials, key=race.trials.__getitem__, default=1)]
    trainers: dict[str, tuple[Callable[..., None], Any]] = {TUNERY: (run_tunery, None)}
    if _has_other_kernels(task):
        trainers[ON_TORCH] = run_tunery, KernelChoice()
    trainers |= {trl_label(size): (run_trl, size) for size in sizes}
    if has_defaults:
        trainers[DEFAULTS] = run_trl, None
    with ExitStack() as stack:
        contenders = {}
        for name, (trainer, setting) in trainers.items():
            contender = Contender(task.job_folder / f"{name}.log", trainer, task, setting)
            contenders[name] = stack.enter_context(closing(contender))
        for contender in contenders.values():
            contender.wait_until_loaded()
        for _ in range(plan.steps):
            race.rates.append(max(matmul_rates(plan.device.kind, plan.dtype).values()))
            for name, contender in contenders.items():
                race.steps.setdefault(name, []).append(contender.step())
    race.operations = needed_operations(task, [step.metrics for step in race.steps[TUNERY]])
    return race


def _trials(case: Case, task: JobTask) -> dict[int, float]:
    """Returns the seconds that a short step takes TRL at each size. One sequence needs no trial."""
    if task.plan.device.kind == "cuda":
        batch_size, sizes = case.batch_size, [case.sequences // part for part in (4, 2, 1)]
    else:  # as few rows as fill the largest micro-batch
        sizes = [size for size in case.micro_batches if case.sequences % size == 0]
        batch_size = -(-max(sizes) * case.batch_size // case.sequences)
    if len(sizes) == 1:
        return {}
    order = [max(sizes), *sizes]  # the first warms up, and takes all the memory that any needs
    log, seconds = task.job_folder / "TRL's trials.log", {}
    with closing(Contender(log, try_trl, task, batch_size, order)) as trl:
        trl.wait_until_loaded()
        trl.step()
        for size in sizes:
            trl.load_next()
            seconds[size] = trl.step().seconds
    return seconds


def _has_other_kernels(task: JobTask) -> bool:
    """Returns whether the job uses any kernel but torch's own."""
    plan = task.plan
    if plan.device.kind == "cuda":
        return False
    kernels = choice_of_box().of(getattr(torch, plan.dtype))
    return kernels.many_rows != "torch" or bool(
        plan.sampled_at_once and kernels.few_rows != "torch"
    )
