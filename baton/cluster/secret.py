"""The secret with which routers and workers recognise each other."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from baton.errors import SetupError
from baton.files import expand_home, read_text

MIN_SECRET_CHARS = 16
_VARIABLE = "BATON_CLUSTER_SECRET"


def cluster_secret(shared: bool, file: str | None = None) -> str:
    """Returns a random secret, or if `shared` the user's own: from `file`, the environment or the default file."""
    if not shared:
        return secrets.token_hex(32)
    secret, source = os.environ.get(_VARIABLE, "").strip(), _VARIABLE
    if file:
        secret, source = read_text(expand_home(file), 1 << 20).strip(), file
    elif not secret:
        path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "baton" / "cluster-secret-v1"
        if not path.exists():
            _create(path)
        secret, source = read_text(path, 1 << 20).strip(), str(path)
    if len(secret) < MIN_SECRET_CHARS:
        raise SetupError(f"the cluster secret in {source} must have at least {MIN_SECRET_CHARS} characters")
    return secret


def _create(path: Path) -> None:
    """Writes a new secret file atomically. If two commands race, the first wins and both read its secret."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.link(draft.name, path)
    except OSError as error:
        raise SetupError(f"cannot write {path} ({error.strerror}); set {_VARIABLE} instead") from None
