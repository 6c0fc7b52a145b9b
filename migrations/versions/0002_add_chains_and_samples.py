"""Add chains and samples"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "samples",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("rollout", sa.JSON(none_as_null=True), nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name=op.f("fk_samples_job_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job_id", "step", "number", name=op.f("pk_samples")),
    )
    op.create_table(
        "dependencies",
        sa.Column("plan_id", sa.Text(), nullable=False),
        sa.Column("param", sa.Text(), nullable=False),
        sa.Column("needed_id", sa.Text(), nullable=False),
        sa.Column("checkpoint_id", sa.Text(), nullable=True),
        sa.ForeignKeyConstraint(["needed_id"], ["jobs.id"], name=op.f("fk_dependencies_needed_id")),
        sa.ForeignKeyConstraint(
            ["plan_id"], ["plans.id"], name=op.f("fk_dependencies_plan_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("plan_id", "param", name=op.f("pk_dependencies")),
    )
    with op.batch_alter_table("dependencies", schema=None) as batch_op:
        batch_op.create_index(batch_op.f("ix_dependencies_needed_id"), ["needed_id"], unique=False)

    op.execute(
        "INSERT INTO dependencies (plan_id, param, needed_id, checkpoint_id) "
        "SELECT plans.id, 'model', jobs.parent_id, jobs.parent_checkpoint_id "
        "FROM jobs JOIN plans ON plans.job_id = jobs.id WHERE jobs.parent_id IS NOT NULL"
    )
    with op.batch_alter_table("jobs", schema=None) as batch_op:
        batch_op.drop_index(batch_op.f("ix_jobs_parent_checkpoint_id"))
        batch_op.drop_index(batch_op.f("ix_jobs_parent_id"))
        batch_op.drop_constraint(batch_op.f("fk_jobs_parent_id"), type_="foreignkey")
        batch_op.drop_column("parent_id")
        batch_op.drop_column("parent_checkpoint_id")

    with op.batch_alter_table("plans", schema=None) as batch_op:
        batch_op.add_column(sa.Column("prepared_attempt", sa.BigInteger(), nullable=True))
        batch_op.add_column(
            sa.Column("is_provisional", sa.Boolean(), server_default=sa.false(), nullable=False)
        )
        batch_op.create_index(
            batch_op.f("ix_plans_is_provisional"), ["is_provisional"], unique=False
        )

    op.execute(
        "UPDATE plans SET prepared_attempt = attempt "
        "WHERE job_id IS NOT NULL AND status = 'succeeded'"
    )
