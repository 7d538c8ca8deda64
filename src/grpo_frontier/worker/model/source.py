"""What can be known of a model without its weights: where it is, its config and its tokenizer."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file, find_adapter_config_file
from transformers.utils.hub import resolve_revision

from grpo_frontier.errors import BadInput, first_line, is_out_of_memory
from grpo_frontier.records import RunFolder
from grpo_frontier.spec import ModelSpec, TaskSpec
from grpo_frontier.spec.objects import BASE
from grpo_frontier.worker.model import shapes
from grpo_frontier.worker.model.adapter_files import AdapterFiles


@dataclass(frozen=True)
class ModelSource:
    base: str  # the hub id or folder that holds the weights
    revision: str | None  # of the base: on the hub, a commit
    adapter: AdapterFiles | None  # a PEFT adapter to start from
    config: Any
    tokenizer: Any
    vocab_size: int  # the ids that have an embedding; a tokenizer may know a few more
    has_weights: bool = True  # without them, the model's are random
    keeps_experts: bool = False  # out of nf4, as a checkpoint that is stored in 4 bits does

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each hub repository, an adapter's first, as effective settings."""
        found = filter(None, (self.adapter.revision if self.adapter else None, self.revision))
        return dict(zip(("model.commit", "model.base_commit"), found, strict=False))


def recorded_commits(run: RunFolder) -> dict[str, str]:
    """The arguments with which `open_source` finds what that run began from."""
    effective = run.effective()
    names = (name for name in ("commit", "base_commit") if f"model.{name}" in effective)
    return {name: effective[f"model.{name}"] for name in names}


def open_source(
    spec: ModelSpec, commit: str | None = None, base_commit: str | None = None
) -> ModelSource:
    if shapes.is_built_in(spec):
        config = shapes.built_in_config(spec.name)
        tokenizer = shapes.byte_tokenizer()
        tokenizer.model_context = config.max_position_embeddings
        return ModelSource(spec.name, None, None, config, tokenizer, config.vocab_size)

    name = _located(spec.name, f"model.name={spec.name}", "Give a model folder or a hub id.")
    if spec.revision and Path(name).is_dir():
        raise BadInput(
            f"model.revision={spec.revision} is for a model on the hub, and {spec.name} is a "
            "folder. Remove model.revision."
        )
    remote = {"trust_remote_code": spec.trust_remote_code}
    with explaining_failure(spec):
        own = _commit_of(name, commit or spec.revision)
        base, revision, adapter, has_own = name, own, None, False
        if find_adapter_config_file(name, revision=own):
            adapter = AdapterFiles(name, own)
            base, revision = _base_of(adapter, base_commit if own else commit)
            has_own = bool(optional_file(name, own, "tokenizer_config.json"))
        config = AutoConfig.from_pretrained(base, revision=revision, **remote)
        load = partial(AutoTokenizer.from_pretrained, **remote)
        if has_own:  # An adapter has no config, and offline transformers would insist on one.
            tokenizer = load(name, revision=own, config=PreTrainedConfig())
        else:
            tokenizer = load(base, revision=revision)
        vocab_size = getattr(config.get_text_config(), "vocab_size", None) or len(tokenizer)
        if adapter:
            # The base's own tokenizer may know tokens that have no embedding, as Gemma 3's does.
            if has_own and len(tokenizer) > vocab_size:
                known = optional_file(base, revision, "tokenizer_config.json")
                if not known or len(tokenizer) > len(load(base, revision=revision)):
                    vocab_size = len(tokenizer)
            vocab_size = adapter.vocab_size() or vocab_size
    _check_tokenizer(tokenizer, vocab_size, spec.name)
    tokenizer.model_vocab_size = vocab_size  # like its model_max_length, for checking prompts
    tokenizer.model_context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return ModelSource(base, revision, adapter, config, tokenizer, vocab_size)


def is_found_by_name(source: ModelSource) -> bool:
    """Whether an adapter may rely on its name for this base. transformers reads no revision."""
    if (folder := Path(source.base)).is_dir():  # a run replaces its models when it goes on
        return not any(RunFolder.of_model(str(path)) for path in (folder, folder.parent))
    return source.revision == _commit_of(source.base, None, from_cache=True)


def chat_template(task: TaskSpec) -> str | None:
    """The text of task.chat_template, which is that text, a built-in's name or a file."""
    given = task.chat_template
    if not given or "{{" in given or "{%" in given:
        return given
    built_in = resources.files("grpo_frontier.worker") / "tasks" / "data" / f"{given}.jinja"
    file = built_in if given.isidentifier() and built_in.is_file() else Path(given).expanduser()
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"Cannot read task.chat_template={given}: {error.strerror}.") from None


def end_ids(tokenizer: Any, model: Any) -> set[int]:
    """The ids at which completions stop. `generate` reads only the generation config's."""
    return listed_end_ids(tokenizer, model.config.get_text_config(), model.generation_config)


def listed_end_ids(*owners: Any) -> set[int]:
    listed = (getattr(owner, "eos_token_id", None) for owner in owners)
    return {i for x in listed if x is not None for i in (x if isinstance(x, list) else [x])}


def optional_file(name: str, revision: str | None, file: str) -> str | None:
    """The path of a file of a model folder or a hub repository, if it has one."""
    return cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


@contextmanager
def explaining_failure(spec: ModelSpec) -> Iterator[None]:
    """Turn the libraries' complaints about a model into one message with a fix."""
    try:
        yield
    except BadInput:
        raise
    except (
        ImportError,
        OSError,
        RuntimeError,
        SafetensorError,
        ValueError,
        pickle.UnpicklingError,
    ) as error:
        if is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{spec.name} comes with its own Python code. "
                "If you trust it, set model.trust_remote_code=true."
            ) from error
        fix = "Give the hub id or folder of a causal language model; a private one needs HF_TOKEN."
        if isinstance(error, ImportError):
            fix = "Install that package, or give a checkpoint that does not need it."
        at = f" at model.revision={spec.revision}" if spec.revision else ""
        cause = first_line(error)
        raise BadInput(f"Cannot load model.name={spec.name}{at}: {cause}. {fix}") from error


def _located(name: str, what: str, fix: str) -> str:
    path = str(Path(name).expanduser()) if name.startswith("~") else name
    if (path.startswith((".", "/")) or path.count("/") > 1) and not Path(path).is_dir():
        raise BadInput(f"{what} is not a folder. {fix}")
    return path


def _commit_of(name: str, revision: str | None, from_cache: bool = False) -> str | None:
    """None for a folder. If neither the hub nor the cache knows it, loading will say why."""
    if Path(name).is_dir():
        return None
    found = resolve_revision(name, revision, local_files_only=from_cache)
    return getattr(found, "resolved", revision)


def _base_of(adapter: AdapterFiles, commit: str | None) -> tuple[str, str | None]:
    config = adapter.config()
    fix = "Set base_model_name_or_path in its adapter_config.json to a model folder or a hub id."
    if not (given := config.base_model_name_or_path):
        raise BadInput(f"The adapter {adapter.name} names no base model. {fix}")
    if Path(given).name == BASE and (own := Path(adapter.name, BASE)).is_dir():
        given = str(own)  # the folder may have moved since it was saved
    base = _located(given, f"The base of the adapter {adapter.name}, {given},", fix)
    revision = _commit_of(base, commit or config.revision)
    if find_adapter_config_file(base, revision=revision):
        raise BadInput(f"The base of the adapter {adapter.name} is an adapter too. {fix}")
    return base, revision


def _check_tokenizer(tokenizer: Any, vocab_size: int, name: str) -> None:
    if not tokenizer.encode("test", add_special_tokens=False):
        raise BadInput(f"model.name={name} has no tokenizer files. Save its tokenizer there.")
    # An added token without an embedding, such as an image's placeholder, harms only its prompts.
    if set(range(vocab_size, len(tokenizer))) - tokenizer.added_tokens_decoder.keys():
        raise BadInput(
            f"The tokenizer of {name} has {len(tokenizer)} tokens, and its "
            f"model only {vocab_size}. Save the model with its own tokenizer."
        )
