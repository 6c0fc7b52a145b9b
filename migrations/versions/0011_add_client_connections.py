"""Add the connections of users' own graders, and the hashes of graders' code"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "client_connections",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("owner_id", sa.Text(), nullable=False),
        sa.Column("job_ids", sa.JSON(), nullable=False),
        sa.Column("handlers", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("alive_until", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(
            ["owner_id"],
            ["users.id"],
            name=op.f("fk_client_connections_owner_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_client_connections")),
        sa.UniqueConstraint("id", name=op.f("uq_client_connections_id")),
    )
    op.add_column("jobs", sa.Column("client_handlers", sa.JSON(none_as_null=True)))
    op.add_column("jobs", sa.Column("code_hashes", sa.JSON(none_as_null=True)))
