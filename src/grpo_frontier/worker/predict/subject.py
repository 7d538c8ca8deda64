"""What a prediction needs of the model and the task: a config, and the longest prompt."""

import copy
import itertools
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer

from grpo_frontier.errors import BadInput
from grpo_frontier.spec import RunSpec, TaskSpec
from grpo_frontier.spec.prediction import CannotPredict
from grpo_frontier.worker.model import quantized, shapes
from grpo_frontier.worker.model.source import ModelSource, explaining_failure, open_source
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.tasks.data.sources import source_examples

_USUAL_PROMPT_TOKENS = 512


@dataclass(frozen=True)
class Subject:
    source: ModelSource  # of a plain model, with the byte tokenizer
    longest_prompt: int
    is_4_bit: bool  # as it is stored
    notices: list[str]
    held: Any  # the real tokenizer and task, whose memory is part of the process's own

    def adapt(self, spec: RunSpec) -> RunSpec:
        """A checkpoint that is stored in 4 bits takes what one quantised at load does."""
        return spec.with_values({"model.quantize": "nf4"}) if self.is_4_bit else spec


def read_subject(spec: RunSpec) -> Subject:
    source, lacking = _open(spec)
    task, longest = None, spec.task.max_prompt_tokens or _USUAL_PROMPT_TOKENS
    if spec.task.name != "synthetic":
        try:
            if not lacking:
                task = load_task(spec, source.tokenizer)
                longest = task.longest_prompt
            elif _has_any_length(spec.task) and (most := _most_tokens(spec, source)) > longest:
                longest = most
                lacking += ", and without it each byte counts as a token, about four times too many"
        except BadInput as error:
            if spec.task.path or not (spec.task.dataset or spec.task.name == "gsm8k"):
                raise
            lacking = f"The data could not be fetched ({str(error).partition('. ')[0]})"
    notices = []
    if lacking and spec.task.name != "synthetic":
        notices.append(
            f"{lacking}, so prompts are taken to be {longest} tokens long. "
            "task.max_prompt_tokens sets that."
        )

    config = copy.deepcopy(source.config)
    is_4_bit = quantized.prepare_config(config, spec, lambda message: None)
    for owner in (config, config.get_text_config()):
        stored = vars(owner).pop("quantization_config", None)
        if is_4_bit and stored and not stored.get("load_in_4bit"):
            kind = "int8" if stored.get("load_in_8bit") else stored.get("quant_method")
            raise CannotPredict(f"weights that are stored as {kind}")
    config.get_text_config().vocab_size = source.vocab_size  # an adapter may have added tokens
    plain = replace(source, adapter=None, config=config, tokenizer=shapes.byte_tokenizer())
    plain = replace(plain, keeps_experts=is_4_bit)
    return Subject(plain, longest, is_4_bit, notices, (source.tokenizer, task))


def _has_any_length(task: TaskSpec) -> bool:
    """Whether its prompts are the user's own, and no setting limits them."""
    return task.reads_rows and bool(task.path or task.dataset) and not task.max_prompt_tokens


def _most_tokens(spec: RunSpec, source: ModelSource) -> int:
    """A token has at least one byte. A message's keys stand in for its template's tokens."""
    examples = source_examples(spec.task)
    rows = itertools.chain(examples.train, examples.held_out or ())
    texts = (f"{spec.task.system_prompt or ''}{row.content}" for row in rows)
    most = max((len(text.encode(errors="replace")) for text in texts), default=0)
    context = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    return min(most, context - spec.rollout.max_new_tokens) if context else most


def _open(spec: RunSpec) -> tuple[ModelSource, str | None]:
    """The source, and why it has no tokenizer of its own if it has none."""
    model = spec.model
    is_cached = shapes.has_shape(model) and isinstance(
        try_to_load_from_cache(model.name, "tokenizer.json"), str
    )
    if shapes.has_shape(model) and not shapes.is_built_in(model):
        if not is_cached and _has_any_length(spec.task):
            with suppress(BadInput):  # it downloads the tokenizer, and no weights
                return open_source(model), None
        config = shapes.built_in_config(model.name)
        tokenizer = _cached_tokenizer(model.name, config) if is_cached else None
        source = ModelSource(model.name, None, None, config, tokenizer, config.vocab_size)
        return source, None if tokenizer else f"The tokenizer of {model.name} is not downloaded"
    try:
        return open_source(model), None
    except BadInput as without_tokenizer:
        try:
            with explaining_failure(model):
                config = AutoConfig.from_pretrained(
                    os.path.expanduser(model.name),
                    revision=model.revision,
                    trust_remote_code=model.trust_remote_code,
                )
        except BadInput:
            raise without_tokenizer from None
    vocab = config.get_text_config().vocab_size
    source = ModelSource(model.name, model.revision, None, config, None, vocab)
    return source, f"{model.name} has no usable tokenizer"


def _cached_tokenizer(name: str, config: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, local_files_only=True)
    tokenizer.model_vocab_size = config.vocab_size
    tokenizer.model_context = config.max_position_embeddings
    return tokenizer
