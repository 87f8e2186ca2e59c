"""The address that the service listens on, and the authorization of its clients."""

import hmac
import ipaddress
import re
import socket
from dataclasses import dataclass, field

from colbert_pyserini.errors import InputError

TOKEN_VARIABLE = "COLBERT_PYSERINI_TOKEN"
WRITE_TOKEN_VARIABLE = "COLBERT_PYSERINI_WRITE_TOKEN"
_TOKEN_HINT = f"Set {TOKEN_VARIABLE}, or pass --token-file."


@dataclass(frozen=True)
class Access:
    """Where the service listens, and which clients may read and write.

    Args:
        host: The address to listen on. Any address but loopback requires `token`.
        port: The port to listen on. 0 selects a free port.
        token: The bearer token that clients must send.
        proxy_names: The host names under which a reverse proxy forwards requests to loopback. They require `token`.
        writable: Whether clients may add and delete passages. This requires `token` or `write_token`.
        write_token: If set, the only token that may add and delete. It may also read.

    Raises:
        InputError: A token is malformed, a required one is missing, or the two are equal.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    proxy_names: tuple[str, ...] = ()
    writable: bool = False
    write_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not all(token is None or re.fullmatch(r"[!-~]+", token) for token in (self.token, self.write_token)):
            raise InputError("A token must be one word of ASCII letters, digits and punctuation, and not empty.")
        if self.write_token and self.write_token == self.token:
            raise InputError("The write token must differ from the token, or every reader could write.")
        if self.writable and not (self.token or self.write_token):
            raise InputError(f"--writable needs a token, or any local program could change the index. {_TOKEN_HINT}")
        if self.proxy_names and not self.token:
            raise InputError(f"--proxy-name needs a token, since a proxy admits other machines. {_TOKEN_HINT}")

    def bind_socket(self) -> socket.socket:
        """Return a socket that is bound to `host` and `port`, and is not listening yet."""
        try:
            infos = socket.getaddrinfo(self.host or None, self.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        except (socket.gaierror, UnicodeError):
            raise InputError(f"Cannot resolve the host {self.host!r}. Use an address of this machine.") from None
        family, socket_type, protocol, _, address = min(infos)  # IPv4, if the name has both families.
        if not self.token and not is_loopback(str(address[0])):
            raise InputError(f"Other machines can reach {address[0]}, so serving on it needs a token. {_TOKEN_HINT}")
        listener = socket.socket(family, socket_type, protocol)
        try:
            if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # On Windows, SO_REUSEADDR would share the port.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError as error:
            listener.close()
            raise InputError(
                f"Cannot listen on {self.host}, port {self.port}: {error.strerror}. Choose another --port or --host."
            ) from None
        return listener

    def can_read(self, authorization: str) -> bool:
        """Return whether a request with this Authorization header may search."""
        return self.token is None or _has_token(authorization, self.token) or self.can_write(authorization)

    def can_write(self, authorization: str) -> bool:
        """Return whether a request with this Authorization header may add and delete."""
        token = self.write_token or self.token
        return token is not None and _has_token(authorization, token)

    def is_allowed_host(self, header: str) -> bool:
        """Return whether a Host header names this service. After DNS rebinding, it names the attacker's site."""
        name = re.sub(r":\d*$", "", header).strip("[]").lower()
        return is_loopback(name) or name in map(str.lower, ("localhost", self.host, *self.proxy_names))


def _has_token(authorization: str, token: str) -> bool:
    scheme, _, credentials = authorization.partition(" ")
    matches = credentials.isascii() and hmac.compare_digest(credentials.strip(), token)
    return matches and scheme.lower() == "bearer"


def is_loopback(address: str) -> bool:
    """Return whether `address` is a loopback IP address."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
