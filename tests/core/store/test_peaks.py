"""Measured peaks of memory: storing them, and correcting plans by them."""

import pytest
from alembic import command
from sqlalchemy import select

from core.errors import TuneryError
from core.planning.correction import make_corrected_plan, memory_factor
from core.spec.hardware import Device, MeasuredPeak
from core.store import peaks
from core.store.migrate import alembic_config, migrate
from core.store.tables import Job, MemoryPeak
from tests.support.first_release import dump, fill_as_first_release
from tests.support.store_steps import CPU

pytestmark = pytest.mark.xdist_group("store")
GIB = 2**30
CARD = Device(
    id="GPU-0", kind="cuda", name="A10", memory_bytes=24 * GIB, capability=8.6, fast_bfloat16=True
)


def measured(*ratios, estimate=10 * GIB, name=CARD.name):
    return [
        MeasuredPeak(device_name=name, estimated_bytes=estimate, peak_bytes=int(ratio * estimate))
        for ratio in ratios
    ]


@pytest.mark.parametrize(
    "device, history, factor",
    [
        (CARD, [], 1),
        (CARD, measured(0.9, 1.2), 1.236),
        (CARD, measured(9), 2),
        (CARD, measured(0.9, 0.85), 1),
        (CARD, measured(0.9, 0.85, 0.8), 0.927),
        (CARD, measured(0.3, 0.3, 0.3), 0.8),
        (CARD, measured(*[0.9] * 10, 1.5), 0.927),
        (CARD, measured(1.5, name="T4"), 1),
        (CARD, measured(0.5, 0.5, 0.5, estimate=GIB), 1),
        (CPU, measured(0.5, 0.5, 0.5, name=CPU.name), 1),
        (CPU, measured(1.2, name=CPU.name), 1.236),
    ],
)
def test_the_factor_covers_the_latest_jobs_of_that_size_on_that_card(device, history, factor):
    assert memory_factor(device, history, 10 * GIB) == factor


def test_a_corrected_estimate_decides_what_fits(rig, tiny):
    def plan(memory_bytes, history):
        rig.device = CARD.model_copy(update={"memory_bytes": memory_bytes})
        return make_corrected_plan(rig.plan_task(tiny()).model_copy(update={"peaks": history}))

    estimate = plan(CARD.memory_bytes, []).memory_bytes
    history = measured(1.5, estimate=estimate)
    assert plan(2 * estimate, history).device.memory_bytes == round(1.545 * estimate)
    assert plan(int(1.3 * estimate), []).memory_bytes == estimate
    with pytest.raises(TuneryError, match="have taken 1.5[45] times their estimate"):
        plan(int(1.3 * estimate), history)


def test_peaks_are_read_newest_first_and_forgotten_after_a_month(tx):
    for name, peak in (("A10", 1), ("T4", 2), ("A10", 3), ("A10", 4)):
        peaks.record(tx, name, 10, peak)
    tx.scalar(select(MemoryPeak).filter_by(peak_bytes=1)).created_at -= peaks.KEEP_SECONDS + 1
    assert [peak.peak_bytes for peak in peaks.recent(tx, [CARD, CARD])] == [4, 3]
    peaks.record(tx, "T4", 10, 5)
    assert sorted(tx.scalars(select(MemoryPeak.peak_bytes))) == [2, 3, 4, 5]


def test_a_database_of_schema_0006_keeps_its_rows_and_gains_the_peaks(empty):
    with empty.engine.begin() as connection:
        if empty.is_sqlite:  # as `migrate` does, since SQLite alters a table by replacing it
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        command.upgrade(alembic_config(connection), "0001")
        fill_as_first_release(connection)
        command.upgrade(alembic_config(connection), "0006")
    before = dump(empty)
    migrate(empty)
    after = dump(empty)
    assert before.keys() | {"memory_peaks"} <= after.keys()
    for table, rows in after.items():  # a new table is empty, and a new column is null
        pairs = zip(rows, before.get(table, []), strict=True)
        assert rows == [dict.fromkeys(new) | old for new, old in pairs], table
    with empty.write() as tx:
        peaks.record(tx, CARD.name, 80 * GIB, 81 * GIB)
        assert peaks.recent(tx, [CARD])[0].peak_bytes == 81 * GIB
        assert tx.scalars(select(Job).where(Job.id == "job-child")).one().status == "queued"
