"""What whoever runs the server decides."""

from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Any

from looplm.util.errors import LooplmError

API_KEY_VARIABLE = "LOOPLM_API_KEY"


@dataclass(frozen=True)
class Settings:
    name: str
    any_name: bool = True  # whether a request may name another model
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_queue: int = 256
    max_loops: int | None = None
    append_system: bool = False
    defaults: dict[str, Any] = field(default_factory=dict)  # for the options that a request leaves out

    def __post_init__(self) -> None:
        if self.api_key is not None and not (self.api_key and all("!" <= char <= "~" for char in self.api_key)):
            raise LooplmError("the API key must be printable ASCII, without spaces, and not empty")
        if self.api_key and self.no_auth:
            raise LooplmError(f"--no-auth contradicts the API key in --api-key or {API_KEY_VARIABLE}")
        if not (is_loopback(self.host) or self.api_key or self.no_auth):
            raise LooplmError(
                f"other machines could reach {self.host or 'every address'}: "
                f"set --api-key or {API_KEY_VARIABLE}, or pass --no-auth to let anyone in"
            )


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or (is_address(host) and ip_address(host).is_loopback)


def is_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True
