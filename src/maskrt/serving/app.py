"""The FastAPI application.

A route's `name` is its `route` label in the metrics, and part of its OpenAPI operation ID.
"""

import base64
from importlib.metadata import version
from importlib.resources import files
from time import perf_counter
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from maskrt.core.errors import MaskrtError
from maskrt.instances import Instances
from maskrt.media.images import ImageLike
from maskrt.media.outputs.images import encode_overlay
from maskrt.media.outputs.results import make_result_line
from maskrt.media.outputs.tensors import flatten_instances, get_output_names
from maskrt.runtime.model import Model
from maskrt.serving import protocol, schemas
from maskrt.serving.access import Access
from maskrt.serving.limits import HttpError
from maskrt.serving.request_options import resolve_options
from maskrt.serving.service import ParsedRequest, Service

_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'"
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(service: Service, access: Access | None = None) -> FastAPI:
    """Return the ASGI app. Without `access` it accepts requests from localhost only."""
    access = access or Access()
    app = FastAPIOffline(
        title="maskrt",
        version=version("maskrt"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.add_middleware(_RequestMiddleware, service=service, access=access)
    for error_type in (MaskrtError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_type, _make_error_response)

    async def check_key(bearer: _Bearer) -> None:
        access.check_key(bearer.credentials if bearer else None)

    dependencies = [Depends(check_key)] if access.needs_key else []
    app.include_router(
        _create_native_routes(service), dependencies=dependencies, responses=schemas.ERROR_RESPONSES
    )
    app.include_router(
        _create_protocol_routes(service),
        dependencies=dependencies,
        responses=schemas.ERROR_RESPONSES,
    )
    app.include_router(_create_public_routes(service))
    return app


def _create_native_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["maskrt"])

    @router.post(
        "/segment", name="segment", response_model=schemas.Line, openapi_extra=schemas.IMAGE_BODY
    )
    async def segment_image(
        request: Request, query: Annotated[schemas.SegmentOptions, Query()]
    ) -> Response:
        """Segment the encoded image in the request body."""
        model = service.get_batcher().model

        def parse_body(body: bytes) -> ParsedRequest:
            options, mask_format = resolve_options(model, **query.model_dump(exclude={"overlay"}))

            def render_line(image: ImageLike, instances: Instances) -> bytes:
                extra_fields = {}
                if query.overlay:
                    jpeg = base64.b64encode(encode_overlay(image, instances, body)).decode()
                    extra_fields["overlay"] = f"data:image/jpeg;base64,{jpeg}"
                line = make_result_line("request", instances, extra_fields, mask_format)
                return msgspec.json.encode(line) + b"\n"

            return ParsedRequest([body], options, render_line)

        (line,) = await service.process_request(request, parse_body)
        return Response(line, media_type="application/json")

    @router.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in the Prometheus text format."""
        return Response(service.metrics.format_text(), media_type=CONTENT_TYPE_LATEST)

    return router


def _create_protocol_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])

    def get_model(name: str, request: Request) -> Model:
        """Return the model that the path names. Raise 404 if it is unknown, 503 if loading."""
        if (name, request.path_params.get("version", "1")) != (service.name, "1"):
            raise HttpError(404, f"no such model; this server has {service.name!r}, version 1")
        return service.get_batcher().model

    @router.get("", name="server_metadata")
    async def get_server_metadata() -> dict[str, Any]:
        extensions = ["binary_tensor_data"]
        return {"name": "maskrt", "version": version("maskrt"), "extensions": extensions}

    @router.get("/models/{name}", name="model_metadata")
    @router.get("/models/{name}/versions/{version}", name="model_metadata", include_in_schema=False)
    async def get_model_metadata(name: str, request: Request) -> dict[str, Any]:
        return protocol.make_model_metadata(name, get_model(name, request).gives_masks)

    @router.get("/models/{name}/ready", name="model_ready")
    @router.get(
        "/models/{name}/versions/{version}/ready", name="model_ready", include_in_schema=False
    )
    async def check_model_ready(name: str, request: Request) -> dict[str, Any]:
        get_model(name, request)
        return {"name": name, "ready": True}

    @router.post("/models/{name}/infer", name="infer", openapi_extra=schemas.INFERENCE_BODY)
    @router.post("/models/{name}/versions/{version}/infer", name="infer", include_in_schema=False)
    async def run_inference(
        name: str, request: Request, query: Annotated[schemas.Options, Query()]
    ) -> Response:
        """Segment the input `image`, sent as JSON or as a binary tensor.

        The body's `parameters` take the same options as the query, and override it.
        """
        model = get_model(name, request)
        available_outputs = get_output_names(model.gives_masks)
        header_length = request.headers.get(protocol.JSON_LENGTH_HEADER)
        inference = None

        def parse_body(body: bytes) -> ParsedRequest:
            nonlocal inference
            inference = protocol.parse_request(
                body, header_length, available_outputs, service.limits.max_queue
            )
            options, mask_format = resolve_options(model, **query.model_dump() | inference.options)
            return ParsedRequest(
                inference.images,
                options,
                lambda _, instances: flatten_instances(instances, mask_format),
            )

        image_outputs = await service.process_request(request, parse_body)
        assert inference is not None
        body, json_length = protocol.encode_response(name, inference, image_outputs)
        if json_length is None:
            return Response(body, media_type="application/json")
        headers = {protocol.JSON_LENGTH_HEADER: str(json_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")

    return router


def _create_public_routes(service: Service) -> APIRouter:
    """Return the routes that need no API key. They expose nothing about the model."""
    router = APIRouter(tags=["Health"])
    html = (files("maskrt.serving") / "page.html").read_bytes()

    @router.get("/", name="page", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY})

    @router.get("/v2/health/live", name="live")
    async def check_live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/v2/health/ready", name="ready")
    async def check_ready() -> dict[str, bool]:
        """Respond with 503 until the model has loaded and warmed up."""
        service.get_batcher()
        return {"ready": True}

    return router


async def _make_error_response(request: Request | None, error: Exception) -> Response:
    status = getattr(error, "status", 400)
    message = str(error)
    headers: Any = _ERROR_HEADERS.get(status)
    if isinstance(error, HTTPException):
        status = error.status_code
        message = f"{error.detail}; see /docs"
        headers = error.headers
    elif isinstance(error, RequestValidationError):
        first_error = error.errors()[0]
        message = f"the parameter {first_error['loc'][-1]!r}: {first_error['msg']}; see /docs"
    elif isinstance(error, ClientDisconnect):
        status = 499  # only the metrics see this status
    # The traceback references the body, in a cycle that only garbage collection would free.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return JSONResponse({"error": message}, status, headers)


class _RequestMiddleware:
    """Checks each request's origin, and records its duration and status."""

    def __init__(self, app: ASGIApp, service: Service, access: Access) -> None:
        self._app = app
        self._request_seconds = service.metrics.request_seconds
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time = perf_counter()
        app = self._app

        async def send_and_observe(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Label by route name, not by path, so that clients cannot create new series.
                route = getattr(scope.get("route"), "name", "other")
                self._request_seconds.labels(route, message["status"]).observe(
                    perf_counter() - start_time
                )
            await send(message)

        peer = (scope.get("client") or ["127.0.0.1"])[0]  # a Unix socket has none
        try:
            self._access.check_request_origin(peer, scope["method"], Headers(scope=scope))
        except HttpError as error:
            app = await _make_error_response(None, error)
        await app(scope, receive, send_and_observe)
