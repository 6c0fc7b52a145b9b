"""What all tables share: their base class, their ids and their usual kinds of column."""

import secrets
from typing import Any, ClassVar, Literal, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Text,
    false,
    text,
    true,
)
from sqlalchemy.orm import DeclarativeBase, mapped_column

JobStatus = Literal[
    "validating", "waiting", "queued", "running", "paused", "succeeded", "failed", "cancelled"
]
PlanStatus = Literal["pending", "running", "succeeded", "failed"]
StopReason = Literal["pause", "drain", "time_limit", "priority", "time_slice", "reservation"]
DeliveryStatus = Literal["pending", "delivered", "failed"]
Json = dict[str, Any]

# SQLite auto-increments a primary key only if its type is exactly INTEGER.
Serial = BigInteger().with_variant(Integer(), "sqlite")


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def one_of(column: str, values: Any) -> CheckConstraint:
    return CheckConstraint(f"{column} IN {get_args(values)}", name=column)


def zero() -> Any:
    return mapped_column(default=0, server_default=text("0"))


def flag(default: bool = False) -> Any:
    return mapped_column(default=default, server_default=true() if default else false())


def job_key(**options: Any) -> Any:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), **options)


class Base(DeclarativeBase):
    # Named constraints can be altered by a migration on SQLite too.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        int: BigInteger,
        float: Double,
        Json: JSON(none_as_null=True),
        list[Json]: JSON,
        list[str]: JSON,
        JobStatus: Text,
        PlanStatus: Text,
        StopReason: Text,
        DeliveryStatus: Text,
    }
