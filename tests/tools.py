"""Tokenizers, models and a scripted sampler for tests of tools."""

import importlib.util
import json
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import PreTrainedConfig

from grpo_frontier.spec import RolloutSpec
from grpo_frontier.worker.model.shapes import byte_tokenizer
from grpo_frontier.worker.rollout.collect import Collector
from grpo_frontier.worker.rollout.samplers import Stopping
from grpo_frontier.worker.runtime.world import World
from grpo_frontier.worker.tasks import load_task
from grpo_frontier.worker.types import Completion
from tests.models import quick_spec, save_tiny

_TRL = importlib.util.find_spec("trl")  # `make test-vllm` has none, and needs no template of its
TEMPLATES = _TRL and Path(_TRL.origin).parent / "chat_templates"
SUMS = {
    "task.name": "arithmetic",
    "task.tools": ["calculator"],
    "task.chat_template": "chatml_tools",
    "task.max_prompt_tokens": 2000,
    "rollout.max_new_tokens": 400,
}


def call(name="calculator", **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def chat_tokenizer(template=None, end="<|im_end|>", special=("<|im_start|>",)):
    """Bytes, and the control tokens of one of the real templates that TRL ships."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": end, "extra_special_tokens": list(special)})
    tokenizer.chat_template = template and (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


def save_caller(folder, **shape):
    """A random model that often calls the calculator: for it, a whole call is one token."""
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens([call(expression="1+2"), call(expression="7*6"), call(expression="1/0")])
    end, calls = tokenizer.eos_token_id, slice(len(tokenizer) - 3, len(tokenizer))

    def favour(model):
        model.model.embed_tokens.weight[:, 0] = 30
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[calls, 0], model.lm_head.weight[end, 0] = 0.8, 1.0

    config = {"eos_token_id": end, "vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    save_tiny(folder, edit=favour, **config | shape)
    tokenizer.save_pretrained(folder)
    return {
        **SUMS,
        "model.name": str(folder),
        "task.rewards": ["tests.worker.engines.checksum_reward:checksum"],
        "rollout.max_new_tokens": 90,
    }


class Scripted:
    """A sampler that gives each rollout's turns as `scripts` has them, in text or in ids."""

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts, self.requests = tokenizer, scripts, []
        model = SimpleNamespace(generation_config=None, config=PreTrainedConfig())
        self._stopping = Stopping(RolloutSpec(), tokenizer, model, fixed_length=False)

    def generate(self, requests):
        self.requests.append(list(requests))
        return [self._turn(request) for request in requests]

    def _turn(self, request):
        seed, _, turn = request.seed.partition("/turn ")
        script = self.scripts[int(seed.split("/")[-2])][int(seed.split("/")[-1])]
        ids = written = script[int(turn or 1) - 1]
        if isinstance(written, str):
            ids = [*self.tokenizer.encode(written), self.tokenizer.eos_token_id]
        kept = ids[: request.max_new_tokens]
        text = self._stopping.text(kept)
        return Completion(kept, [-1.0] * len(kept), text, truncated=kept != ids)

    def sync_weights(self):
        pass

    def release(self):
        pass

    def take_metrics(self):
        return {}


def scripted_collector(scripts, changes=None, tokenizer=None):
    """`scripts` has the turns of each member of each group. One row of data is quick to load."""
    sizes = {"train.prompts": len(scripts), "train.group_size": len(scripts[0])}
    Path("one.jsonl").write_text('{"question": "What is 40 + 2?", "answer": "42"}')
    changes = changes or {}
    rows = {} if "task.name" in changes else {"task.name": "file", "task.path": "one.jsonl"}
    spec, tokenizer = quick_spec(SUMS | rows | sizes | changes), tokenizer or chat_tokenizer()
    task = load_task(spec, tokenizer)
    return Collector(spec, Scripted(tokenizer, scripts), task, World(torch.device("cpu")))


def play(*scripts, changes=None, tokenizer=None):
    """One group's rollouts."""
    return scripted_collector([scripts], changes, tokenizer).next_batch(1)[0]


def outputs(completion):
    return [m["content"] for m in completion.conversation.messages if m["role"] == "tool"]
