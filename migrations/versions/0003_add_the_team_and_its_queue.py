"""Add the team and its queue"""

from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "policy",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("rules", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_policy")),
    )
    with op.batch_alter_table("api_keys", schema=None) as batch_op:
        batch_op.add_column(sa.Column("ending", sa.Text(), nullable=True))

    with op.batch_alter_table("attempts", schema=None) as batch_op:
        batch_op.add_column(sa.Column("training_since", sa.Double(), nullable=True))
        batch_op.add_column(
            sa.Column("is_borrowing", sa.Boolean(), server_default=sa.false(), nullable=False)
        )

    with op.batch_alter_table("files", schema=None) as batch_op:
        batch_op.add_column(
            sa.Column("shared", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.create_index(
            batch_op.f("ix_files_shared_number"), ["shared", "number"], unique=False
        )

    with op.batch_alter_table("jobs", schema=None) as batch_op:
        batch_op.add_column(
            sa.Column("shared", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("idempotency_key", sa.Text(), nullable=True))
        batch_op.add_column(sa.Column("pace", sa.JSON(none_as_null=True), nullable=True))
        batch_op.add_column(
            sa.Column("runs_alone", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(
            sa.Column("is_reserving", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.add_column(sa.Column("stop_reason", sa.Text(), nullable=True))
        batch_op.add_column(sa.Column("time_limit_seconds", sa.BigInteger(), nullable=True))
        batch_op.add_column(
            sa.Column("seconds_used", sa.Double(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.add_column(
            sa.Column("failures", sa.BigInteger(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.add_column(
            sa.Column("disk_bytes", sa.BigInteger(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.add_column(
            sa.Column("stored_bytes", sa.BigInteger(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.create_index(
            batch_op.f("ix_jobs_owner_id_idempotency_key"),
            ["owner_id", "idempotency_key"],
            unique=True,
        )
        batch_op.create_index(
            batch_op.f("ix_jobs_owner_id_status_number"),
            ["owner_id", "status", "number"],
            unique=False,
        )
        batch_op.create_index(
            batch_op.f("ix_jobs_shared_number"), ["shared", "number"], unique=False
        )

    with op.batch_alter_table("plans", schema=None) as batch_op:
        batch_op.add_column(sa.Column("worker_id", sa.Text(), nullable=True))
        batch_op.add_column(
            sa.Column(
                "prepared_bytes", sa.BigInteger(), server_default=sa.text("0"), nullable=False
            )
        )

    with op.batch_alter_table("users", schema=None) as batch_op:
        batch_op.add_column(
            sa.Column("is_active", sa.Boolean(), server_default=sa.true(), nullable=False)
        )
        batch_op.add_column(sa.Column("max_queued_jobs", sa.BigInteger(), nullable=True))
        batch_op.add_column(sa.Column("max_running_devices", sa.BigInteger(), nullable=True))
        batch_op.add_column(sa.Column("max_stored_bytes", sa.BigInteger(), nullable=True))
        batch_op.add_column(
            sa.Column("device_seconds", sa.Double(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.add_column(
            sa.Column("recent_seconds", sa.Double(), server_default=sa.text("0"), nullable=False)
        )
        batch_op.add_column(
            sa.Column("recent_at", sa.Double(), server_default=sa.text("0"), nullable=False)
        )

    with op.batch_alter_table("workers", schema=None) as batch_op:
        batch_op.add_column(sa.Column("others_bytes", sa.JSON(none_as_null=True), nullable=True))
        batch_op.add_column(
            sa.Column("is_draining", sa.Boolean(), server_default=sa.false(), nullable=False)
        )

    _count_past_use()


def _count_past_use() -> None:
    """Adds earlier jobs' device time and stored bytes to the totals. Fair share starts at zero."""
    connection = op.get_bind()
    seconds: dict[str, float] = {}
    stored: Counter[str] = Counter()
    ended = "SELECT job_id, ended_at - started_at FROM attempts WHERE ended_at IS NOT NULL"
    for job_id, held in connection.execute(sa.text(ended)):
        seconds[job_id] = seconds.get(job_id, 0) + held
    for table in ("checkpoints", "artifacts"):
        manifests = sa.text(f"SELECT job_id, manifest FROM {table}").columns(manifest=sa.JSON)
        for job_id, manifest in connection.execute(manifests):
            stored[job_id] += sum(file["bytes"] for file in manifest["files"].values())
    change = sa.text("UPDATE jobs SET seconds_used = :seconds, stored_bytes = :size WHERE id = :id")
    for job_id in seconds.keys() | stored.keys():
        counts = {"id": job_id, "seconds": seconds.get(job_id, 0), "size": stored[job_id]}
        connection.execute(change, counts)
    op.execute(
        "UPDATE users SET device_seconds = "
        "COALESCE((SELECT SUM(seconds_used) FROM jobs WHERE owner_id = users.id), 0)"
    )
