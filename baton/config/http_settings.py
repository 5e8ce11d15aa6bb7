"""The settings of the router's HTTP port: its address, TLS files and keys."""

import os
import re
import ssl
from dataclasses import dataclass, field

from baton.api.http import show_address
from baton.config.schema import ClusterConfig
from baton.errors import SetupError
from baton.protocol.sockets import is_loopback

_KEY_VARIABLE, _ADMIN_KEY_VARIABLE = "BATON_API_KEY", "BATON_ADMIN_KEY"
MAX_KEY_CHARS = 1024


@dataclass(frozen=True)
class HttpSettings:
    hostname: str
    port: int
    cors_origins: list[str]
    certfile: str | None
    keyfile: str | None
    api_key: str | None = field(repr=False)
    admin_key: str | None = field(default=None, repr=False)

    def url(self, host: str, port: int) -> str:
        return f"{'https' if self.certfile else 'http'}://{show_address(host, port)}"

    def __str__(self) -> str:
        return self.url(self.hostname, self.port) if self.port else f"a free port on {self.hostname}"


def http_settings(config: ClusterConfig) -> HttpSettings:
    certfile, keyfile = (name and os.path.expanduser(name) for name in (config.ssl_certfile, config.ssl_keyfile))
    if keyfile and not certfile:
        raise SetupError("ssl_keyfile needs ssl_certfile")
    if certfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
        except OSError as error:
            is_unreadable = not isinstance(error, ssl.SSLError)
            cause = error.strerror if is_unreadable else "they are not a PEM certificate and its unencrypted key"
            raise SetupError(f"cannot use {certfile} and {keyfile or 'the key in it'} for TLS: {cause}") from None
    api_key = _key(config.api_key, "api_key", _KEY_VARIABLE)
    admin_key = _key(config.admin_key, "admin_key", _ADMIN_KEY_VARIABLE)
    if admin_key and admin_key == api_key:
        raise SetupError("the admin key must differ from the API key, or every client could drain the workers")
    return HttpSettings(config.hostname, config.port, config.cors_origins, certfile, keyfile, api_key, admin_key)


def _key(key: str | None, source: str, variable: str) -> str | None:
    if key is None:
        key, source = os.environ.get(variable) or None, variable
    if key is not None and not re.fullmatch(rf"[!-~]{{1,{MAX_KEY_CHARS}}}", key := key.strip()):
        raise SetupError(f"{source} must be 1 to {MAX_KEY_CHARS} ASCII characters, with no spaces")
    return key


def refuse_open_access(config: ClusterConfig) -> None:
    """Refuses to listen beyond loopback with no API key, unless `allow_unauthenticated` asks for that."""
    try:
        is_exposed = not is_loopback(config.hostname)
    except (OSError, UnicodeError):  # opening the port will say what is wrong
        return
    if is_exposed and not _key(config.api_key, "api_key", _KEY_VARIABLE) and not config.allow_unauthenticated:
        raise SetupError(
            f"{config.hostname} can be reached from other machines, and there is no API key; "
            f"set {_KEY_VARIABLE} or api_key, or pass --allow_unauthenticated"
        )
