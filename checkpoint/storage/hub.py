"""Reading one commit of a repository on Hugging Face's Hub, whatever is pushed meanwhile."""

from __future__ import annotations

from typing import Any


class Commits:
    """Turns each branch into the commit that it was at when it was first asked for."""

    def __init__(self, fs: Any) -> None:
        self._fs = fs
        self._known: dict[tuple[str, str, str], str] = {}

    def pinned(self, name: str) -> str:
        from huggingface_hub import HfApi, constants

        path = self._fs.resolve_path(name)
        if not hasattr(path, "revision"):  # It is in a bucket, which has no history.
            return name
        key = path.repo_type, path.repo_id, path.revision
        if key not in self._known:
            api = HfApi(endpoint=self._fs.endpoint, token=self._fs.token)
            found = api.repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision)
            if not found.sha:
                raise OSError(f"the Hub does not say which commit {path.revision} is")
            self._known.setdefault(key, found.sha)
        kind = constants.REPO_TYPES_URL_PREFIXES.get(path.repo_type, "")
        return f"{kind}{path.repo_id}@{self._known[key]}/{path.path_in_repo}".rstrip("/")
