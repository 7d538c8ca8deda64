"""A saved PEFT adapter, in a folder or on the hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from grpo_frontier.errors import BadInput

# The tensors that have a row for each token.
_BY_TOKEN = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|embeddings?|word_embeddings|tok_embeddings|wte|lm_head)"
    r"\.((base_layer\.|token_adapter\.base_layer\.|lora_B\.)?weight|(?P<across>lora_embedding_A))$"
)


@dataclass(frozen=True)
class AdapterFiles:
    name: str
    revision: str | None

    def config(self) -> Any:
        from peft import PeftConfig

        try:
            return PeftConfig.from_pretrained(self.name, revision=self.revision)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise BadInput(
                f"PEFT cannot read the adapter_config.json of {self.name} ({error!r}). "
                "Save the adapter again, or upgrade PEFT if a newer one wrote it."
            ) from error

    def tensors(self) -> dict[str, Tensor]:
        from peft import load_peft_weights

        folder = Path(self.name)  # PEFT would take a folder without them for a hub id
        if folder.is_dir() and not any(folder.glob("adapter_model.*")):
            raise BadInput(f"{self.name} has no adapter_model.safetensors. Copy it there.")
        return load_peft_weights(self.name, device="cpu", revision=self.revision)

    def vocab_size(self) -> int | None:
        """That of the model it was trained on, if it holds or adapts the embeddings or the head."""
        for key, tensor in self.tensors().items():
            if (found := _BY_TOKEN.search(key)) and "vis" not in key:
                return tensor.shape[1 if found["across"] else 0]
        return None
