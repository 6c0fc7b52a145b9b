"""The FastAPI application."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from fastapi.responses import PlainTextResponse
from fastapi_offline import FastAPIOffline

from api.background.sweeper import Sweeper
from api.http.authentication import AuthMiddleware
from api.http.dependencies import TheService
from api.http.errors import DOCUMENTED, handle_errors
from api.http.polls import QuickPolls
from api.openai import grader_routes as openai_graders
from api.openai import routes as openai_jobs
from api.routes import (
    aliases,
    artifacts,
    chat,
    connections,
    dashboard,
    disk,
    file_rows,
    files,
    history,
    hub_tokens,
    jobs,
    keys,
    links,
    plans,
    predictions,
    queue,
    sweeps,
    trackers,
    users,
    webhooks,
    workers,
)
from api.schemas.jobs import ErrorAnswer, Health
from api.views.monitoring import Monitoring, Timing
from api.views.queue import QueueView
from core.service import Service
from core.store.workers import live_workers

_DESCRIPTION = """\
Upload a file, post a job spec, and get back a model that was reloaded and checked.

To try it here: press **Authorize** and paste the key from `admin.key` in `TUNERY_HOME`, then run an
example under **POST /v1/jobs**. Times are Unix seconds.
"""
_operations = APIRouter(tags=["Operations"])


@_operations.get("/healthz", responses={503: {"model": ErrorAnswer}})
def check_health(service: TheService) -> Health:
    """Check that the service is up, and count its live workers. It needs no key."""
    with service.database.read() as tx:
        return Health(workers=len(live_workers(tx)))


@_operations.get("/metrics", response_class=PlainTextResponse)
def export_metrics(request: Request) -> PlainTextResponse:
    """Export Prometheus metrics. It needs no key, so the metrics name no user and no job."""
    text = request.app.state.monitoring.render()
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="Tunery",
        version=version("tunery"),
        description=_DESCRIPTION,
        redoc_url=None,
        responses=DOCUMENTED,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        # Swagger UI would otherwise send the schema's URL to a validator on the internet.
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    app.state.service, app.state.sweeper = service, Sweeper(service)
    app.state.is_stopping = lambda: False
    app.state.queue_view, app.state.monitoring = QueueView(service), Monitoring(service)
    app.add_middleware(AuthMiddleware, service=service)
    app.add_middleware(QuickPolls, database=service.database)
    app.add_middleware(Timing, monitoring=app.state.monitoring)
    handle_errors(app)
    # The predictions' CSV route must come before the route that serves any artifact's file.
    of_jobs = (
        files,
        file_rows,
        plans,
        jobs,
        history,
        predictions,
        artifacts,
        links,
        trackers,
        chat,
        connections,
    )
    for resource in (
        *of_jobs,
        aliases,
        sweeps,
        queue,
        workers,
        disk,
        users,
        hub_tokens,
        keys,
        webhooks,
    ):
        app.include_router(resource.router, prefix="/v1")
    for resource in (openai_jobs, openai_graders):
        app.include_router(resource.router, prefix="/v1")
    app.include_router(_operations)
    app.include_router(dashboard.router)
    return app
