"""Triton's folders of files, for the libraries that keep their own there. smalti's cache is apart from them."""

from __future__ import annotations

import os
from typing import Any

from .. import knobs
from .._utils import triton_key as triton_key


class CacheManager:
    """The base of the classes that `TRITON_CACHE_MANAGER` may name."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.key = key


class FileCacheManager(CacheManager):
    """The folder for `key`."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key)
        root = knobs.cache.dump_dir if dump else knobs.cache.override_dir if override else knobs.cache.dir
        self.cache_dir = os.path.join(root, key)
        self.lock_path = self._make_path("lock")
        if dump or not override:
            os.makedirs(self.cache_dir, exist_ok=True)

    def _make_path(self, filename: str) -> str:
        return os.path.join(self.cache_dir, filename)

    def has_file(self, filename: str) -> bool:
        return os.path.exists(self._make_path(filename))

    def get_file(self, filename: str) -> str | None:
        return self._make_path(filename) if self.has_file(filename) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """Writes bytes, or anything else as it prints. The file appears whole."""
        path = self._make_path(filename)
        unfinished = self._make_path(f".unfinished-{os.urandom(12).hex()}")
        with open(unfinished, "xb") as file:
            file.write(data if isinstance(data, bytes) else str(data).encode())
        os.replace(unfinished, path)
        return path

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        """Notes some paths, by name."""
        import json

        return self.put(json.dumps({"child_paths": group}), f"__grp__{filename}", binary=False)

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Those of the noted paths that exist."""
        import json

        try:
            with open(self._make_path(f"__grp__{filename}"), "rb") as file:
                return {name: path for name, path in json.load(file)["child_paths"].items() if os.path.exists(path)}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None


def _base32(key: str) -> str:
    """The name of the folder for a hexadecimal key."""
    import base64

    return base64.b32encode(bytes.fromhex(key)).decode().rstrip("=")


def get_cache_manager(key: str) -> Any:
    return (knobs.cache.manager_class or FileCacheManager)(_base32(key))
