"""Chooses the device that a job is planned for, and how several devices would share the job."""

from collections import defaultdict

from core.errors import TuneryError, unsupported
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.spec.resources import Strategy


def best_device(spec: JobSpec, devices: list[Device]) -> Device:
    """Returns the device to plan for: the best one that a worker has.

    For a job on several devices, it is the weakest of the best set that one worker has.
    """
    workers: dict[str | None, dict[str, Device]] = defaultdict(dict)
    count = spec.resources.devices
    for device in devices:
        if device.works_with_others or count == 1:
            workers[device.worker][device.id] = device
    ranked = [sorted(own.values(), key=_strength, reverse=True) for own in workers.values()]
    candidates = [own[count - 1] for own in ranked if len(own) >= count]
    if not candidates:
        has_mig = not all(device.works_with_others for device in devices)
        mig = " A job cannot span MIG instances." if has_mig else ""
        raise TuneryError(
            f"No live worker has {count} devices; the most is {max(map(len, ranked), default=1)}."
            f"{mig} Ask for fewer, or start a worker that has more.",
            code="does_not_fit",
            param="resources.devices",
        )
    return max(candidates, key=_strength)


def _strength(device: Device) -> tuple[bool, int, float]:
    return device.kind == "cuda", device.memory_bytes, device.capability


def strategies(spec: JobSpec, device: Device) -> list[Strategy]:
    """Returns the strategies that the job may use, the fastest first."""
    asked, count = spec.resources.strategy, spec.resources.devices
    if count == 1 and asked in ("sharded", "layers"):
        raise unsupported("resources.strategy", f"{asked} needs several devices. Ask for more.")
    if count > 1 and not spec.trains:
        raise unsupported(
            "resources.devices", "A merge or an evaluation uses one device. Leave this out."
        )
    problems: dict[Strategy, str | None] = {
        "data_parallel": None,
        "sharded": _cannot_shard(spec),
        "layers": None if device.kind == "cuda" else "needs GPUs: CPU slots share one memory",
    }
    if asked != "auto" and (problem := problems[asked]):
        raise unsupported("resources.strategy", f'{asked} {problem}. Use "auto".')
    possible = [name for name, problem in problems.items() if problem is None]
    return [asked] if asked != "auto" else possible if count > 1 else possible[:1]


def _cannot_shard(spec: JobSpec) -> str | None:
    """Returns why the job's weights cannot be sharded, or None if they can."""
    if spec.quantization:
        return "cannot divide quantised weights"
    if spec.lora and (spec.lora.dora or spec.lora.modules_to_save or spec.lora.bias != "none"):
        return "takes plain LoRA: no dora, bias or modules_to_save"
    if spec.lora is None and spec.training.optimizer not in ("adamw", "sgd"):
        return f"cannot divide the state of {spec.training.optimizer}"
    if spec.lora is None and spec.dtype == "float16":
        return "cannot scale the gradients of all weights in float16"
    return None
