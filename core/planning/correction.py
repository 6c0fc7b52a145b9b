"""Corrects a plan's memory estimate by what earlier jobs really used on the same kind of device.

The planner works with uncorrected estimates. So each device's memory is first scaled to the largest
estimate that really fits there, and the planner's result is then scaled back.
"""

from core.errors import TuneryError
from core.planning.placement import best_device
from core.planning.planner import make_plan
from core.protocol.tasks import PlanTask
from core.spec.hardware import Device, MeasuredPeak
from core.spec.job import JobSpec
from core.spec.plan import Plan

# A small job is mostly CUDA's own overhead, so its error says little about a large job's.
SIMILAR_WITHIN = 3
LATEST = 10
MARGIN = 1.03
LOWEST, HIGHEST = 0.8, 2.0
PEAKS_BEFORE_LOWERING = 3


def memory_factor(device: Device, peaks: list[MeasuredPeak], estimate: int) -> float:
    """Returns the factor that covers the latest jobs of about this size. `peaks` are newest first.

    One job that took more raises it. It is never under 1 on a CPU, whose constants are measured.
    """
    ratios = [
        peak.peak_bytes / peak.estimated_bytes
        for peak in peaks
        if peak.device_name == device.name
        and 1 / SIMILAR_WITHIN <= peak.estimated_bytes / estimate <= SIMILAR_WITHIN
    ][:LATEST]
    worst = max(ratios, default=1.0)
    if worst > 1:
        return round(min(MARGIN * worst, HIGHEST), 3)
    if device.kind == "cpu" or len(ratios) < PEAKS_BEFORE_LOWERING:
        return 1.0
    return round(min(max(MARGIN * worst, LOWEST), 1.0), 3)


def make_corrected_plan(task: PlanTask) -> Plan:
    """Makes a plan whose memory estimate is corrected by the peaks of earlier jobs."""
    real = {(device.worker, device.id): device for device in task.devices}
    shown = [_as_the_planner_sees_it(device, task.peaks) for device in task.devices]
    planned_for = best_device(JobSpec.model_validate(task.spec), shown)
    device = real[planned_for.worker, planned_for.id]
    try:
        plan = make_plan(task.model_copy(update={"devices": shown}))
    except TuneryError as error:
        if error.code == "does_not_fit" and planned_for != device:
            error.message += (
                f" The device's {device.memory_bytes / 2**30:.1f} GiB count as "
                f"{planned_for.memory_bytes / 2**30:.1f}, since large jobs on it have taken "
                f"{device.memory_bytes / planned_for.memory_bytes:.2f} times their estimate."
            )
        raise
    # The queue may put the job on any device that holds it.
    candidates = [device, *filter(plan.device.met_by, task.devices)]
    factor = max(memory_factor(each, task.peaks, plan.memory_bytes) for each in candidates)
    corrected = min(round(factor * plan.memory_bytes), device.memory_bytes)
    plan.device.uncorrected_memory_bytes = plan.memory_bytes
    plan.memory_bytes = plan.device.memory_bytes = corrected
    return plan


def _as_the_planner_sees_it(device: Device, peaks: list[MeasuredPeak]) -> Device:
    factor = memory_factor(device, peaks, device.memory_bytes)
    return device.model_copy(update={"memory_bytes": int(device.memory_bytes / factor)})
