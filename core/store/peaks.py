"""The estimated and the real peak memory of past jobs, which correct later plans."""

from sqlalchemy import delete, select

from core.spec.hardware import Device, MeasuredPeak
from core.store.database import Transaction
from core.store.tables import MemoryPeak

# Peaks expire: drivers and libraries change, and one odd job must not raise estimates for ever.
KEEP_SECONDS = 30 * 24 * 3600
_READ_FOR_EACH_NAME = 200


def record(tx: Transaction, device_name: str, estimated_bytes: int, peak_bytes: int) -> None:
    tx.execute(delete(MemoryPeak).where(MemoryPeak.created_at < tx.now - KEEP_SECONDS))
    sizes = {"estimated_bytes": estimated_bytes, "peak_bytes": peak_bytes}
    tx.add(MemoryPeak(device_name=device_name, created_at=tx.now, **sizes))


def recent(tx: Transaction, devices: list[Device]) -> list[MeasuredPeak]:
    """Returns the peaks measured on these kinds of device, the newest of each kind first."""
    kept = select(MemoryPeak).where(MemoryPeak.created_at >= tx.now - KEEP_SECONDS)
    newest = kept.order_by(MemoryPeak.number.desc()).limit(_READ_FOR_EACH_NAME)
    return [
        MeasuredPeak.model_validate(row, from_attributes=True)
        for name in sorted({device.name for device in devices})
        for row in tx.scalars(newest.where(MemoryPeak.device_name == name))
    ]
