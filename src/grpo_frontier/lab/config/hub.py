"""The models and data sets that a run takes from the hub, and the commits that those are at."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from grpo_frontier.spec import ModelSpec, RunSpec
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


def model_file(name: str, revision: str | None, file: str) -> Path | None:
    """In a model's folder or in the hub's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache  # slow to import

    name, revision = expanded([name, revision])
    if _is_folder(name):
        return Path(name, file).expanduser()
    with suppress(OSError, ValueError):
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
    return None


def adapter_base(model: ModelSpec) -> Repo | None:
    """If the model is an adapter. The name may be that of a folder."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if file := model_file(model.name, model.revision, "adapter_config.json"):
            config = json.loads(file.read_bytes())
            return Repo("model", str(config["base_model_name_or_path"]), config.get("revision"))
    return None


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
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import repo_info, resolve_revision

    kind, name, revision = expanded(list(repo))
    # Online, `resolve_revision` has no time limit, and points the cache at files that it lacks.
    with suppress(Exception):  # whatever the network raises
        return repo_info(name, repo_type=kind, revision=revision, timeout=TIMEOUT_S).sha
    with suppress(Exception):  # it was never downloaded, or has no valid name
        cached = resolve_revision(name, repo_type=kind, revision=revision, local_files_only=True)
        return cached.resolved
    return None
