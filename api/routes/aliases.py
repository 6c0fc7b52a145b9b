"""Aliases: stable names for jobs and checkpoints."""

from typing import Annotated

from fastapi import APIRouter, Body, Path, Query
from sqlalchemy import exists, select

from api.http.dependencies import Caller, TheService
from api.http.paging import After, LongLimit, page
from api.schemas.aliases import AliasTarget, AliasVersionView, AliasView, Rollback
from api.schemas.jobs import Deleted, Page
from core.store import alias_changes, aliases
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Alias, AliasVersion, Job, User

router = APIRouter(prefix="/aliases", tags=["Aliases"])
Name = Annotated[str, Path(description="The alias, such as `triage-prod`.")]


@router.get("")
def list_aliases(
    service: TheService,
    user: Caller,
    after: After = None,
    limit: LongLimit = 100,
    job_id: Annotated[
        str | None, Query(description="Only those of this job and its checkpoints.")
    ] = None,
) -> Page[AliasView]:
    """List the caller's own aliases and those of the jobs that the caller can see, by name."""
    query = aliases.visible(user).where(Alias.name > (after or "")).order_by(Alias.name)
    if job_id is not None:
        query = query.where(Alias.job_id == job_id)
    with service.database.read() as tx:
        return page(tx, query, limit, lambda alias: _view(user, alias))


# With `path`, a name such as team/model is told what a name may be, and not that there is no route.
@router.put("/{name:path}")
def set_alias(name: Name, target: AliasTarget, service: TheService, user: Caller) -> AliasView:
    """Create an alias, or point it at another job or checkpoint. Its target can then be neither
    deleted nor pruned, and does not expire. Jobs that were already submitted keep their model."""
    with service.database.write() as tx:
        return _view(user, alias_changes.point(tx, user, name, target.model))


@router.get("/{name}")
def get_alias(name: Name, service: TheService, user: Caller) -> AliasView:
    """Get one alias."""
    with service.database.read() as tx:
        return _view(user, aliases.find(tx, user, name))


@router.get("/{name}/history")
def list_alias_history(
    name: Name,
    service: TheService,
    user: Caller,
    after: Annotated[
        int | None, Query(ge=1, le=10**9, description="The last version of the page before.")
    ] = None,
    limit: LongLimit = 100,
) -> Page[AliasVersionView]:
    """List an alias's versions, newest first. Its owner and the admins see all of them, and others
    only those whose job they can see."""
    query = select(AliasVersion).filter_by(name=name).order_by(AliasVersion.version.desc())
    if after is not None:
        query = query.where(AliasVersion.version < after)
    with service.database.read() as tx:
        alias = aliases.find(tx, user, name)
        if not (user.is_admin or alias.owner_id == user.id):
            query = query.where(
                exists().where(Job.id == AliasVersion.job_id, visible_to(user, Job))
            )
        return page(tx, query, limit, lambda version: _version_view(tx, user, version))


@router.post("/{name}/rollback")
def roll_back_alias(
    name: Name,
    service: TheService,
    user: Caller,
    rollback: Annotated[Rollback | None, Body(examples=[{}])] = None,
) -> AliasView:
    """Point an alias at an earlier version's model, as a new version. Each rollback without a
    `version` goes one model further back."""
    version = rollback.version if rollback else None
    with service.database.write() as tx:
        return _view(user, alias_changes.roll_back(tx, user, name, version))


@router.delete("/{name}")
def delete_alias(name: Name, service: TheService, user: Caller) -> Deleted:
    """Delete an alias with its history. Its target stays, and is no longer protected by it."""
    with service.database.write() as tx:
        alias_changes.delete(tx, user, name)
    return Deleted(id=name, object="alias")


def _view(user: User, alias: Alias) -> AliasView:
    job = alias.job
    sees_job = user.is_admin or job.shared or job.owner_id == user.id
    return AliasView(
        id=alias.name,
        name=alias.name,
        version=alias.version,
        model=alias.model,
        job_id=job.id,
        job_name=job.name if sees_job else None,
        step=alias.step,
        owner=alias.owner.name,
        shared=job.shared,
        created_at=int(alias.created_at),
        updated_at=int(alias.updated_at),
    )


def _version_view(tx: Transaction, user: User, row: AliasVersion) -> AliasVersionView:
    return AliasVersionView(
        id=str(row.version),
        version=row.version,
        model=row.model,
        job_id=row.job_id,
        step=row.step,
        restores=row.restores,
        is_available=alias_changes.is_available(tx, user, row),
        set_by=row.set_by,
        created_at=int(row.created_at),
    )
