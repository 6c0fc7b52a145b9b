"""Light work that a worker does while the caller waits: planning, listing modules, and grading."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import JSONResponse
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from api.http.dependencies import Caller, Notify, TheService
from api.http.errors import error_response, error_type
from api.http.paging import After, Limit, by_id
from api.schemas.examples import MODEL, SpecBody, TrialBody
from api.schemas.jobs import Page, PendingPlan, PlanView
from api.schemas.plans import PlanEntry
from api.views.jobs import error_view
from core.errors import TuneryError
from core.protocol.tasks import Failed
from core.service import Service
from core.spec.grader_trial import GraderTrialResult
from core.spec.plan import ModelModules
from core.spec.stored import from_stored
from core.store import aliases, plans, workers
from core.store.accounts import find, find_own, visible_to
from core.store.plan_turns import OPEN
from core.store.tables import Json, PlanRequest, User
from core.trackers import require_trackers

router = APIRouter(tags=["Plans"])
POLL_SECONDS = 0.05
_NOT_YET: dict[int | str, dict[str, Any]] = {
    202: {"model": PendingPlan, "description": "Not ready after 60 seconds."}
}
_ENTRIES = select(
    *(PlanRequest.id, PlanRequest.job_id, PlanRequest.status, PlanRequest.error),
    *(PlanRequest.created_at, PlanRequest.started_at, PlanRequest.stage.label("kind")),
    *(PlanRequest.spec["model"].as_string().label("model"), User.name.label("owner")),
).join(User)
PlanId = Annotated[str, Path(description="The id from a 202 answer, or from the list of plans.")]


@router.post("/plans", response_model=PlanView, responses=_NOT_YET)
async def make_plan(
    request: Request, spec: SpecBody, service: TheService, user: Caller, notify: Notify
) -> Any:
    """Read all of the data with the model's tokenizer, and say what a job with this spec would
    train on (200) or why it cannot run (422). It loads no weights and queues no job. Closing the
    connection before the response cancels the plan."""
    require_trackers(spec.trackers)
    plan_id = await run_in_threadpool(_request, service, user, "plan", spec.as_submitted())
    notify()
    return await _wait(request, service, user, plan_id)


@router.get("/plans")
def list_plans(
    service: TheService,
    user: Caller,
    after: After = None,
    limit: Limit = 20,
    unfinished: Annotated[bool, Query(description="Only those that wait or run.")] = False,
) -> Page[PlanEntry]:
    """List the caller's requests for plans, modules and grader trials from the last day, and their
    jobs' unfinished plans, newest first. An admin sees everyone's."""
    is_open = PlanRequest.status.in_(OPEN)
    is_listed = is_open if unfinished else is_open | PlanRequest.job_id.is_(None)
    newest_first = _ENTRIES.order_by(PlanRequest.created_at.desc(), PlanRequest.id)
    with service.database.read() as tx:
        rows = tx.execute(newest_first.where(is_listed, visible_to(user, PlanRequest))).all()
    page = by_id(list(rows), after, limit)
    return Page(data=[_entry(row) for row in page.data], has_more=page.has_more)


@router.post("/plans/{plan_id}/cancel")
def cancel_plan(plan_id: PlanId, service: TheService, user: Caller) -> PlanEntry:
    """End a request that waits or runs, and free its worker. For a job's plan, cancel the job."""
    with service.database.write() as tx:
        plans.cancel(tx, find_own(tx, user, PlanRequest, plan_id))
        return _entry(tx.execute(_ENTRIES.where(PlanRequest.id == plan_id)).one())


def _entry(row: Any) -> PlanEntry:
    fields = row._asdict()
    fields |= {
        "created_at": int(row.created_at),
        "started_at": row.started_at and int(row.started_at),
    }
    if row.error and row.error["code"] == "cancelled":
        fields |= {"status": "cancelled", "error": None}
    elif row.error:
        fields["error"] = error_view(row.error)
    return from_stored(PlanEntry, fields)


@router.get(
    "/plans/{plan_id}",
    response_model=PlanView | ModelModules | GraderTrialResult,
    responses=_NOT_YET,
)
def get_plan(plan_id: PlanId, service: TheService, user: Caller) -> Any:
    """Get the result of a request for a plan, modules or a grader trial that returned 202. Results
    are kept for a day."""
    return _answer(_read(service, user, plan_id))


@router.get("/modules", response_model=ModelModules, responses=_NOT_YET)
async def list_modules(
    request: Request,
    model: Annotated[
        str,
        Query(min_length=1, max_length=1000, description="As in a job spec.", examples=[MODEL]),
    ],
    service: TheService,
    user: Caller,
    notify: Notify,
) -> Any:
    """List a model's modules, for choosing `lora.targets` and `lora.modules_to_save`."""
    plan_id = await run_in_threadpool(_request, service, user, "modules", {"model": model})
    notify()
    return await _wait(request, service, user, plan_id)


@router.post("/graders/try", response_model=GraderTrialResult, responses=_NOT_YET)
async def try_graders(
    request: Request, trial: TrialBody, service: TheService, user: Caller, notify: Notify
) -> Any:
    """Score one sample completion as an RL job would. A reward model runs on the worker's CPU; if
    it is a job, that job must have succeeded."""
    given = trial.model_dump(mode="json", exclude_unset=True)
    plan_id = await run_in_threadpool(_request, service, user, "grade", given)
    notify()
    return await _wait(request, service, user, plan_id)


def _request(service: Service, user: User, stage: str, spec: Json) -> str:
    with service.database.write() as tx:
        plan = plans.request(tx, user, stage, aliases.resolved_in(tx, user, spec))
        if not workers.live_workers(tx):
            message = "No worker is running, and plans are made by workers. Start `tunery worker`."
            raise TuneryError(message, code="no_worker")
        return plan.id


def _read(service: Service, user: User, plan_id: str) -> PlanRequest:
    with service.database.read() as tx:
        return find(tx, user, PlanRequest, plan_id)


def _abandon(service: Service, plan_id: str) -> None:
    with service.database.write() as tx:
        if (plan := tx.get_one(PlanRequest, plan_id)).status in OPEN:
            plans.cancel(tx, plan)


async def _wait(request: Request, service: Service, user: User, plan_id: str) -> Any:
    began = time.monotonic()
    while True:
        if await request.is_disconnected():  # the caller never learned the id
            await run_in_threadpool(_abandon, service, plan_id)
        plan = await run_in_threadpool(_read, service, user, plan_id)
        waited = time.monotonic() - began
        if plan.status not in OPEN or waited >= service.settings.plan_wait_seconds:
            return _answer(plan)
        await asyncio.sleep(POLL_SECONDS + waited / 50)


def _answer(plan: PlanRequest) -> Any:
    if plan.error:
        error = Failed(**plan.error).as_error()
        is_ours = error_type(error.code) == "server_error" and error.code != "disk_full"
        return error_response(error, 500 if is_ours else 422)
    if plan.status == "succeeded" and plan.result:
        if plan.stage == "plan":
            return from_stored(PlanView, plan.result | {"id": plan.id})
        return from_stored(
            ModelModules if plan.stage == "modules" else GraderTrialResult, plan.result
        )
    pending = PendingPlan(id=plan.id, status="running" if plan.status == "running" else "pending")
    return JSONResponse(pending.model_dump(), 202, {"Location": f"/v1/plans/{plan.id}"})
