"""Keeps large requests, however many come at once, from taking the memory and the time of the others.

A request has a weight, in bytes of body or what costs as much. Up to `LIGHT` it is free. What is over that comes from
one allowance for the whole server until the response has ended, and such requests are prepared one at a time.
"""

import asyncio
from contextlib import AbstractAsyncContextManager, nullcontext

from starlette.types import Scope

from looplm.serve.errors import ApiError
from looplm.util.jsons import MAX_NESTING

LIGHT = 64 << 10
ALLOWANCE = 64 << 20
LOGPROB_WEIGHT = 4

# In one body. Parsing it holds the GIL, and each object takes some hundred times its text.
MAX_CONTAINERS = 100_000
MAX_STRINGS = 500_000
MAX_VALUES = 2_000_000
_CONTAINER_WEIGHT = 128
_STRING_WEIGHT = 24
_VALUE_WEIGHT = 4

_SCHEMAS_AT_ONCE = 8  # one thread compiles them, and those that wait for it must not take every other thread
_SCOPE_KEY = "looplm.claim"
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")


class Allowance:
    """Only the event loop uses it."""

    def __init__(self) -> None:
        self.left = ALLOWANCE
        self.heavy_turn = asyncio.Lock()
        self.schema_turn = asyncio.Semaphore(_SCHEMAS_AT_ONCE)


class Claim:
    """One request's part of the allowance."""

    def __init__(self, allowance: Allowance, scope: Scope) -> None:
        self._allowance = allowance
        self._weight = 0
        scope[_SCOPE_KEY] = self

    @staticmethod
    def of(scope: Scope) -> Claim:
        claim: Claim = scope[_SCOPE_KEY]
        return claim

    def add(self, weight: int) -> None:
        charge = max(0, self._weight + weight - LIGHT) - self._charged
        if charge > self._allowance.left:
            message = "too many large requests are in progress; try again"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "2"})
        self._allowance.left -= charge
        self._weight += weight

    def release(self) -> None:
        self._allowance.left += self._charged
        self._weight = 0

    def turn(self, has_schema: bool = False) -> AbstractAsyncContextManager[object]:
        """To hold while the request is measured or prepared."""
        if self._charged:
            return self._allowance.heavy_turn
        return self._allowance.schema_turn if has_schema else nullcontext()

    @property
    def _charged(self) -> int:
        return max(0, self._weight - LIGHT)


def weight_when_parsed(body: bytes) -> int:
    """Of the objects that a body of JSON would become. It refuses too many, or too deep, without making any."""
    if b"\0" in body:  # JSON has none, unless it is UTF-16 or UTF-32, in which a byte of any character may be a quote
        raise ApiError(400, "the body is not valid JSON in UTF-8")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = _at_most(unescaped.count(b'"') // 2, MAX_STRINGS, "strings")
    structure = b"".join(unescaped.split(b'"')[::2])
    values = _at_most(structure.count(b","), MAX_VALUES, "values")
    containers = _at_most(structure.count(b"[") + structure.count(b"{"), MAX_CONTAINERS, "arrays and objects")
    if containers > MAX_NESTING:
        _check_depth(structure.translate(None, _NOT_BRACKETS)[: 2 * containers])
    return containers * _CONTAINER_WEIGHT + strings * _STRING_WEIGHT + values * _VALUE_WEIGHT


def _at_most(count: int, limit: int, what: str) -> int:
    if count > limit:
        raise ApiError(413, f"the body is over the limit of {limit:,} {what}")
    return count


def _check_depth(brackets: bytes) -> None:
    depth = 0
    for bracket in brackets:
        depth += 1 if bracket in b"[{" else -1
        if depth > MAX_NESTING:
            raise ApiError(400, f"the body is nested too deeply: the limit is {MAX_NESTING} levels")
