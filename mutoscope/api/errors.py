"""Every HTTP error, in OpenAI's shape."""

import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException

from mutoscope.errors import RequestError
from mutoscope.models.hub import first_line

log = logging.getLogger(__name__)
CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    415: "unsupported_media_type",
    416: "range_not_satisfiable",
    429: "queue_full",
    503: "unavailable",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


def error_response(status: int, message: str, param: str | None = None, headers: Any = None) -> JSONResponse:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if param:
        param = _encodable(param)
    detail = ErrorDetail(message=_encodable(message), type=kind, param=param, code=CODES.get(status, "error"))
    return JSONResponse(ErrorBody(error=detail).model_dump(), status, headers)


def _encodable(text: str) -> str:
    """A client's JSON can hold half of a surrogate pair, which a message may quote."""
    return text.encode(errors="replace").decode()


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    def refused(_: Request, error: RequestError) -> JSONResponse:
        return error_response(400, str(error), error.param)

    @app.exception_handler(RequestValidationError)
    def bad_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        return error_response(400, f"{first['loc'][-1]}: {first['msg']}", str(first["loc"][-1]))

    @app.exception_handler(HTTPException)
    def http(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(error.status_code, error.detail, headers=error.headers)

    @app.exception_handler(SQLAlchemyError)
    @app.exception_handler(OSError)
    def unavailable(request: Request, error: Exception) -> JSONResponse:
        log.error("%s %s failed: %s", request.method, request.url.path, first_line(error))
        return error_response(503, "the server cannot reach or write its database or storage; try again later")

    @app.exception_handler(Exception)
    def unexpected(_: Request, error: Exception) -> JSONResponse:
        return error_response(500, "unexpected error; the server's log has the cause")
