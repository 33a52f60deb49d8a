"""Compiled kernels on disk: one file a key, with a checksum. A cache that fails is only a miss."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("OCDSL_CACHE_DIR") or platformdirs.user_cache_dir("ocdsl")) / "kernels"


def read(key: str) -> bytes | None:
    try:
        content = (directory() / key).read_bytes()
    except OSError:
        return None
    payload = content[_DIGEST:]
    return payload if content[:_DIGEST] == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Readers see the whole entry or none of it."""
    draft = directory() / f"{key}.{uuid.uuid4().hex}"
    with suppress(OSError):
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_checksum(key, payload) + payload)
            draft.replace(directory() / key)
        finally:
            draft.unlink(missing_ok=True)


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
