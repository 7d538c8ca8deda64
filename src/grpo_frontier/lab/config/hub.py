"""The models and data sets that a run takes from the hub, and the commits that those are at."""

import functools
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from grpo_frontier.spec import ModelSpec, RunSpec
from grpo_frontier.spec.objects import BASE
from grpo_frontier.spec.redact import expanded
from grpo_frontier.spec.shapes import SHAPES

TIMEOUT_S = 10


class Repo(NamedTuple):
    kind: str  # model or dataset
    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" + (f" at {self.revision}" if self.revision else "")


def current_commits(specs: Iterable[RunSpec]) -> dict[str, str]:
    """By each repository's description. One that neither hub nor cache knows is left out."""
    repos = {repo for spec in specs for repo in repos_of(spec)}
    return {str(repo): commit for repo in sorted(repos, key=str) if (commit := _commit(repo))}


def repos_of(spec: RunSpec) -> list[Repo]:
    return [*_models(spec.model), *_datasets(spec)]


def pins(model: ModelSpec, commits: Mapping[str, str]) -> dict[str, str]:
    """The effective settings from which a worker takes the commits to load."""
    named = zip(("model.commit", "model.base_commit"), map(str, _models(model)), strict=False)
    return {key: commits[repo] for key, repo in named if repo in commits}


def model_file(name: str, revision: str | None, file: str, fetch: bool = False) -> Path | None:
    """In a model's folder or in the hub's cache. Only with `fetch` is it downloaded."""
    name, revision = expanded([name, revision])
    if _is_folder(name):
        return Path(name, file).expanduser()
    with suppress(OSError, ValueError):
        if isinstance(cached := _hub().try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
    return _downloaded(name, revision, file) if fetch else None


def model_config(name: str, revision: str | None, file: str, fetch: bool = False) -> dict[str, Any]:
    """Empty if it cannot be read. The worker says what is wrong with such a model."""
    path = model_file(name, revision, file, fetch)
    with suppress(OSError, ValueError):
        if path and isinstance(config := json.loads(path.read_bytes()), dict):
            return config
    return {}


def adapter_base(model: ModelSpec, fetch: bool = False) -> Repo | None:
    """If the model is an adapter. The name may be that of a folder."""
    config = model_config(model.name, model.revision, "adapter_config.json", fetch)
    name = config.get("base_model_name_or_path")
    if name and Path(str(name)).name == BASE and _is_folder(own := f"{model.name}/{BASE}"):
        name = own  # as the worker finds it, wherever the folder has moved
    return Repo("model", str(name), config.get("revision")) if name else None


def _models(model: ModelSpec) -> list[Repo]:
    if model.name == "tiny" or (model.init == "random" and model.name in SHAPES):
        return []
    both = (Repo("model", model.name, model.revision), adapter_base(model))
    return [repo for repo in both if repo and not _is_folder(repo.name)]


def _datasets(spec: RunSpec) -> list[Repo]:
    task = spec.task
    name = task.dataset or ("openai/gsm8k" if task.name == "gsm8k" and not task.path else None)
    return [Repo("dataset", name)] if name and not _is_folder(name) else []


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(expanded(name)))


def _commit(repo: Repo) -> str | None:
    kind, name, revision = expanded(list(repo))
    where = {"repo_type": kind, "revision": revision}
    # Online, `resolve_revision` has no time limit, and points the cache at files that it lacks.
    with suppress(Exception):  # whatever the network raises
        return cast(str | None, _hub().repo_info(name, **where, timeout=TIMEOUT_S).sha)
    with suppress(Exception):  # it was never downloaded, or has no valid name
        return str(_hub().resolve_revision(name, **where, local_files_only=True).resolved)
    return None


@functools.cache  # a failure takes seconds, and a sweep would meet it for each setting
def _downloaded(name: str, revision: str | None, file: str) -> Path | None:
    with suppress(OSError, ValueError):
        return Path(_hub().hf_hub_download(name, file, revision=revision))
    return None


def _hub() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the library reads it as it is imported
    import huggingface_hub  # slow to import

    return huggingface_hub
