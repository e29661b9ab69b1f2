"""Files on the Hugging Face Hub."""

import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache

_SNAPSHOT = re.compile(r".*/snapshots/([0-9a-f]{40})/")


@dataclass(frozen=True)
class Hub:
    """The Hub's usual arguments."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self)

    def pinned_to(self, path: str) -> "Hub":
        """With the commit that a downloaded file is from, so that no push can come between it and the next file."""
        found = _SNAPSHOT.match(Path(path).as_posix())
        return replace(self, revision=found[1]) if found else self

    def download(self, name: str, file: str) -> str:
        return hf_hub_download(name, file, **self.options)

    def has_cached(self, name: str, file: str) -> bool:
        cache = self.cache_dir and os.fspath(self.cache_dir)
        return isinstance(try_to_load_from_cache(name, file, cache_dir=cache, revision=self.revision), str)

    def _cached_files(self, name: str) -> list[str]:
        home = Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
        branch = home / "refs" / (revision := self.revision or "main")
        snapshot = home / "snapshots" / (branch.read_text().strip() if branch.is_file() else revision)
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def files(self, name: str) -> list[str]:
        """Those in the cache, if the Hub cannot be asked."""
        if self.local_files_only:
            return self._cached_files(name)
        try:
            return list_repo_files(name, revision=self.revision, token=self.token)
        except Exception:  # Offline, or a mirror that lists nothing. If the id is wrong, the download says so.
            return self._cached_files(name)
