"""Every failure as OpenAI's error body."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from looplm.llm.options import OptionError
from looplm.util.errors import LooplmError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        # JSONResponse would fail on a lone surrogate that the message quotes.
        return Response(json.dumps(self.body()), self.status_code, self.headers, "application/json")


HANDLED = (HTTPException, RequestValidationError, LooplmError, Exception)


async def respond_to_error(_request: Request, error: Exception) -> Response:
    return _translated(error).response()


def _translated(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _invalid(error)
        case OptionError():
            return ApiError(400, str(error), error.option)
        case LooplmError():  # agent frameworks shorten a conversation when they see this code
            return ApiError(400, str(error), code="context_length_exceeded" if "context of" in str(error) else None)
    return ApiError(500, "the server failed; its log has the cause")


def _invalid(error: RequestValidationError) -> ApiError:
    if isinstance(error.body, bytes):
        return ApiError(415, "the body must be JSON, sent with 'Content-Type: application/json'")
    first = max(error.errors(), key=_relevance)
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][1]}")
    param = _path(error.body, first["loc"][1:], first["type"] == "missing")
    if first["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not supported", param, "unsupported_parameter")
    given = f", not {first['input']!r:.60}" if isinstance(first["input"], str | int | float) else ""
    return ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}{given}", param)


def _relevance(complaint: Mapping[str, Any]) -> tuple[bool, int, bool]:
    """Of a union's complaints, the deepest is about the member that was meant, and that one has the right type."""
    return complaint["type"] == "extra_forbidden", len(complaint["loc"]), not complaint["type"].endswith("_type")


def _path(value: Any, steps: tuple[Any, ...], ends_in_missing_key: bool) -> str | None:
    """Such as messages[0].content. Pydantic's steps also name the members of unions, which are left out."""
    path = ""
    for index, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int):
            path += f"[{step}]"
            value = value[step]
        elif isinstance(value, dict) and (step in value or (ends_in_missing_key and index == len(steps))):
            path += f".{step:.60}"
            value = value.get(step)
    return path.removeprefix(".") or None
