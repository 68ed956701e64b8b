"""Joins the application and its jobs, and sends each HTTP request to its route."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from quickthaw import ApiError, InvalidRequest

from ..app import cors, json_text, parsing, routing
from ..app.application import App
from ..app.call import Call, Parts
from ..app.context import CallContext
from ..app.keys import Caller
from ..app.limits import Limits
from ..app.models.deployment import Deployment
from ..app.models.served import ServedModels
from ..app.response import Response
from ..jobs.plugin_app import PluginApp
from . import endpoints
from .endpoints import ENDPOINTS
from .request import Request

if TYPE_CHECKING:
    from ..jobs.incoming import IncomingWebhooks
    from ..jobs.service import JobService

_EVENT_WAIT_SECONDS = 5  # for a model to say which route an event is for; its sender soon gives up


class Service:
    """The whole API of one process. The code for jobs is imported when a request needs it."""

    def __init__(
        self, models: ServedModels, jobs: JobService | None = None, origins: Sequence[str] = ()
    ) -> None:
        self.models, self._jobs = models, jobs
        self.app = App(models, self, origins)
        self.route_names = list(dict.fromkeys([*ENDPOINTS, *self.app.routes.names]))
        self.is_draining = False
        # Anybody can start an event's upload, so events must not use up the callers' quotas.
        self._event_limits = Limits()

    @property
    def jobs(self) -> JobService:
        from ..jobs.service import JobService

        self._jobs = self._jobs or JobService(self.models.catalog)
        return self._jobs

    @cached_property
    def incoming(self) -> IncomingWebhooks:
        from ..jobs.incoming import IncomingWebhooks

        return IncomingWebhooks()

    def match(self, method: str, path: str) -> routing.Match:
        return routing.match(self.route_names, method, path)

    def handle(self, request: Request, encode: bool = True) -> Response:
        """Answers a request, and blocks until it has the reply or a stream's first result.

        Every failure becomes a response. Without `encode`, a JSON reply stays in its `content`.
        """
        match = self.match(request.method, request.path)
        call = self.app.new_call(request, request.method, match)
        is_preflight = cors.is_preflight(request.method, request.headers)
        if is_preflight:
            parts = self._preflight(request)
        elif match.name in ENDPOINTS:
            parts = self._own_route(call, match, request)
        else:
            parts = self.app.dispatch(call, match, request.read_body)
        response = call.run(parts, encode, is_probe=is_preflight or match.name in endpoints.PROBES)
        response.headers |= self.app.cors.headers(request.headers)
        return response

    def submit_job(self, call: Call, parsed: parsing.ParsedRequest) -> Response:
        from ..jobs import submission

        return submission.submit_request(self.jobs, call, parsed, self.route_names)

    def hand_over_build(self, deployment: Deployment) -> None:
        from ..jobs import builds

        builds.hand_over(self.jobs, deployment)

    def plugin_app(self, call: Call, on_load: Callable[[int], None] | None = None) -> PluginApp:
        return PluginApp(lambda: self.app, lambda: self.jobs, call.context, call.caller, on_load)

    def _preflight(self, request: Request) -> Parts:
        yield self.app.cors.preflight(request.headers)

    def _own_route(self, call: Call, match: routing.Match, request: Request) -> Parts:
        match.check()
        if ENDPOINTS[match.name].needs_key:
            self.app.authenticate(call)
        if match.name in endpoints.PROBES:
            yield self._probe(match.name)
        elif match.name == endpoints.METRICS:
            yield self.app.metrics.response(self.models.catalog.hidden_from(call.caller.name))
        elif match.name == endpoints.OPENAPI:
            self.models.wait_for_reads()
            from .openapi import document

            yield Response.of(document(self.app.routes))
        elif match.name == endpoints.EVENTS:
            yield self._receive_event(call, request)
        elif match.name == endpoints.CLOUD_EVENTS:
            yield self._receive_cloud_event(call, request)
        elif match.name == endpoints.WORK:
            from ..jobs.draining import drain_queue

            yield drain_queue(self.app, self.jobs, call)
        else:
            yield self._job_store_route(call, match, request)

    def _probe(self, name: str) -> Response:
        if name in endpoints.READINESS and (self.is_draining or not self.models.is_ready()):
            cause = "the server is shutting down" if self.is_draining else "the model is loading"
            raise ApiError(503, f"{cause}; try again")
        return Response.of({"status": "ok"})

    def _job_store_route(self, call: Call, match: routing.Match, request: Request) -> Response:
        from . import job_routes

        self.app.limits.replies.check(call.caller.name)
        if match.path.startswith("/v1/files"):
            from .file_routes import answer_file

            response = answer_file(self.app, self.jobs, call, match, request)
        elif match.path.startswith("/v1/batches"):
            response = job_routes.answer_batch(self.app, self.jobs, call, match, request)
        else:
            response = job_routes.answer_job(self.jobs, call, match)
        response.headers["Cache-Control"] = "no-store"
        return response

    def _receive_cloud_event(self, call: Call, request: Request) -> Response:
        from ..jobs import draining
        from . import cloud_events

        caller, length = call.caller.name, request.headers.get("content-length", "")
        cloud_events.check_caller(caller)
        with self.app.limits.admit(caller, request.read_body, length) as content:
            event = cloud_events.parse(request.headers, content)
        reply = cloud_events.handle(event, app := self.plugin_app(call))
        # Google also reports each write of a result or of a job's record, which must start nothing.
        if app.has_submitted and caller == draining.WORK_CALLER.get():
            draining.drain(self.app, self.jobs, call.context.deadline)
        return Response.of(reply)

    def _receive_event(self, call: Call, request: Request) -> Response:
        from ..jobs import submission

        self.incoming.check(request.headers)
        length = request.headers.get("content-length", "")
        with self._event_limits.admit("", request.read_body, length) as content:
            call.identify(Caller(self.incoming.caller(request.headers, content)))
            if not (data := json_text.parse_object(content).get("data")):
                raise InvalidRequest('the event has no "data"; put the request there')
            deadline = min(request.deadline or math.inf, time.time() + _EVENT_WAIT_SECONDS)
            caller, cancelled = call.caller.name, request.cancelled
            context = CallContext(caller=caller, deadline=deadline, cancelled=cancelled)
            if not (target := self.app.target(data, context)):
                raise InvalidRequest(f"the event's data is for no route; {routing.NO_TARGET}")
            parsed = parsing.parse_target(self.app.routes, target, self.plugin_app(call))
            self.app.choose_model(call, parsed.fields)
            self.app.limits.apply(parsed.call)
            return submission.submit_event(self.jobs, call, parsed)
