"""Every failure as an error body: Anthropic's on its paths, and OpenAI's on the others."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from looplm.llm.options import OptionError
from looplm.util.errors import ContextFullError, LooplmError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_PATH = "/v1/messages"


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

    def openai_body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else _TYPES.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status_code >= 500 else "invalid_request_error"
        error: dict[str, Any] = {"type": _ANTHROPIC_TYPES.get(self.status_code, usual), "message": self.detail}
        if self.param == "thread":  # Anthropic's tool runner asks for one, and at this code goes on without
            error["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        body = self.anthropic_body() if path.startswith(_ANTHROPIC_PATH) else self.openai_body()
        # JSONResponse would fail on a lone surrogate that the message quotes.
        return Response(json.dumps(body), self.status_code, self.headers, "application/json")


HANDLED = (HTTPException, RequestValidationError, LooplmError, Exception)


async def respond_to_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    return _translated(error, path).response(path)


def _translated(error: Exception, path: str) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _invalid(error)
        case OptionError():
            return ApiError(400, str(error), error.option)
        case ContextFullError():
            return ApiError(400, _full_context(error, path), code="context_length_exceeded")
        case LooplmError():
            return ApiError(400, str(error))
    return ApiError(500, "the server failed; its log has the cause")


def _full_context(error: ContextFullError, path: str) -> str:
    """Agents compact their conversation when they find these words, and some read the numbers."""
    if path.startswith(_ANTHROPIC_PATH):
        if error.tokens and error.context:
            return f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"  # one is the answer's
        return f"prompt is too long: {error}"
    limit = f"This model's maximum context length is {error.context} tokens. " if error.context else ""
    return f"{limit}The request exceeds the context window: {error}"


def _invalid(error: RequestValidationError) -> ApiError:
    if isinstance(error.body, bytes):
        return ApiError(415, "the body must be JSON, sent with 'Content-Type: application/json'")
    first = max(error.errors(), key=_relevance)
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']}, at character {first['loc'][1]}")
    param = _path(error.body, first["loc"][1:], first["type"] == "missing")
    if first["type"] == "union_tag_invalid":
        kind = first["ctx"]["tag"]
        message = f"{param}: the type {kind!r:.60} is not supported, only {first['ctx']['expected_tags']}"
        return ApiError(400, message, param, "unsupported_value")
    given = f", not {first['input']!r:.60}" if isinstance(first["input"], str | int | float) else ""
    return ApiError(400, f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}{given}", param)


def _relevance(complaint: Mapping[str, Any]) -> tuple[int, bool]:
    """Of a union's complaints, the deepest is about the member that was meant, and that one has the right type."""
    return len(complaint["loc"]), not complaint["type"].endswith("_type")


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
