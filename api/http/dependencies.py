"""The FastAPI dependencies of routes: the service, the caller, and common parameters."""

from collections.abc import Callable
from typing import Annotated

from fastapi import Depends, Path, Request
from fastapi.security import HTTPBearer
from starlette.concurrency import run_in_threadpool

from api.http.job_names import JobName, look_up
from api.views.queue import QueueView
from core.service import Service
from core.store.accounts import require_admin
from core.store.tables import User

# AuthMiddleware has checked the key by now. This gives /docs its Authorize button.
_bearer = HTTPBearer(auto_error=False, description="An API key. The first is in `admin.key`.")


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _user(request: Request, _: Annotated[object, Depends(_bearer)]) -> User:
    return request.state.user


async def _admin(user: Annotated[User, Depends(_user)]) -> User:
    require_admin(user)
    return user


async def _queue_view(request: Request) -> QueueView:
    return request.app.state.queue_view


async def _notify(request: Request) -> Callable[[], None]:
    def notify() -> None:
        request.app.state.queue_view.forget()
        request.app.state.sweeper.notify()

    return notify


TheService = Annotated[Service, Depends(_service)]
Caller = Annotated[User, Depends(_user)]
Admin = Annotated[User, Depends(_admin)]
TheQueue = Annotated[QueueView, Depends(_queue_view)]
Notify = Annotated[Callable[[], None], Depends(_notify)]
SweepId = Annotated[str, Path(description="The sweep's id.")]


async def _named_job(
    request: Request, job_id: Annotated[str, Path(description="The job's id, or an alias.")]
) -> JobName:
    if job_id.startswith("job-"):
        return JobName(job_id)
    return await run_in_threadpool(look_up, request.app.state.service, request.state.user, job_id)


# For routes that concern a job's weights, since an alias may point at one of its checkpoints.
NamedJob = Annotated[JobName, Depends(_named_job)]


async def _job_id(named: NamedJob) -> str:
    return named.job_id


JobId = Annotated[str, Depends(_job_id)]
