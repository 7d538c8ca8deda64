"""Encoded prompts, kept out of the memory that a run measures."""

import hashlib
import json
import pickle
import tempfile
import weakref
from array import array

from grpo_frontier.worker.tasks.examples import Content, text_of
from grpo_frontier.worker.tasks.types import Prompt

_IN_MEMORY_BYTES = 1 << 20


class PromptStore:
    """A list of prompts in an unnamed temporary file, with 20 bytes of memory for each."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self._digest = hashlib.sha256()
        self.keys = array("Q")  # equal for prompts with the same words
        self.lengths = array("I")

    def extend(self, prompts: list[Prompt]) -> None:
        self._file.seek(self._offsets[-1])
        for prompt in prompts:
            size = self._file.write(pickle.dumps((prompt.ids, prompt.content, prompt.columns)))
            self._offsets.append(self._offsets[-1] + size)
            self.keys.append(_key(prompt.content))
            self.lengths.append(len(prompt.ids))
        rows = [(prompt.content, prompt.columns) for prompt in prompts]
        self._digest.update(json.dumps(rows, sort_keys=True, default=repr).encode())

    def digest(self) -> bytes:
        """Of the prompts' text and columns, whatever file format they came in."""
        return self._digest.digest()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Prompt:
        self._file.seek(self._offsets[index])
        return Prompt(*pickle.load(self._file))


def _key(content: Content) -> int:
    text = content if isinstance(content, str) else " ".join(map(text_of, content))
    words = " ".join(text.split()).encode()
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "big")
