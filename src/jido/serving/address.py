"""Where a server is: its URL, its key, the proxy that leads there, and whether it is here."""

import ipaddress
import os
import socket
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil

from jido.errors import UsageError

_ENDPOINTS = ("/chat/completions", "/completions", "/models")
_OPENAI = "https://api.openai.com"
_TUNNELS = ("ssh", "autossh", "sshd", "kubectl", "socat", "cloudflared", "tailscaled")


@dataclass(frozen=True)
class Address:
    base: str
    """What `/chat/completions` follows."""
    host: str
    port: int
    key: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return urlsplit(self.base).netloc

    @property
    def proxy(self) -> str | None:
        """Only for HTTPS to another host. A proxy can read plain HTTP, and with it the key."""
        if not self.base.startswith("https:") or _is_own(self.host):
            return None
        bypassed = urllib.request.proxy_bypass(self.name)
        return None if bypassed else urllib.request.getproxies().get("https")

    @property
    def exposes_key(self) -> bool:
        return bool(self.key) and self.base.startswith("http:") and not _is_own(self.host)

    @property
    def is_local(self) -> bool:
        """A port here that a tunnel listens on is a server elsewhere."""
        return _is_own(self.host) and _listener(self.port) not in _TUNNELS


def read_address(url: str, key: str | None = None) -> Address:
    """No message quotes the URL, which may hold a password."""
    text = url.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    if not host or parts.scheme not in ("http", "https") or not text.isprintable() or " " in text:
        raise UsageError("that is no server's URL. Give one such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise UsageError(
            "the URL is saved in the result, so it may have no user, password or query. "
            "Give a key in --server-key or JIDO_SERVER_KEY."
        )
    path = parts.path.rstrip("/")
    if end := next((each for each in _ENDPOINTS if path.endswith(each)), None):
        path = path.removesuffix(end)
    elif not path:
        path = "/v1"
    base = f"{parts.scheme}://{parts.netloc.lower()}{path}"
    key = (os.environ.get(key_variable(base), "") if key is None else key).strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the server's key has a character that no HTTP header can hold.")
    return Address(base, host, port, key or None)


def key_variable(url: str) -> str:
    """Where a server's key is read. OpenAI's goes only where OpenAI's own client would send it."""
    openais = {_origin(_OPENAI), _origin(os.environ.get("OPENAI_BASE_URL", "").strip())}
    return "OPENAI_API_KEY" if _origin(url) in openais else "JIDO_SERVER_KEY"


def _origin(url: str) -> tuple[str, str | None, int] | None:
    with suppress(ValueError):
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
    return None


def _is_own(host: str) -> bool:
    """It asks no name server."""
    if host.rstrip(".") in ("localhost", socket.gethostname().lower()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    return address.is_loopback or address.is_unspecified or str(address) in own


def _listener(port: int) -> str | None:
    """The program's name, where the system lets this user see it."""
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) and each.pid:
                return psutil.Process(each.pid).name().removesuffix(".exe")
    return None
