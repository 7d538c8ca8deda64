"""Encoded prompts, kept out of the memory that a run measures."""

import hashlib
import json
import os
import pickle
import re
import tempfile
import weakref
from array import array

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.examples import Content, Example, all_text
from grpo_frontier.worker.types import Prompt

_IN_MEMORY_BYTES = 1 << 20
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")  # differs from run to run
_AS_JSON = json.JSONEncoder(sort_keys=True, default=lambda value: _ADDRESS.sub("", repr(value)))


class PromptStore:
    """A list of prompts in an unnamed temporary file, with 20 bytes of memory for each."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets = array("Q", [0])
        self._digest = hashlib.sha256()
        self.keys = array("Q")  # equal for prompts with the same words
        self.lengths = array("I")
        self.column_names: set[str] = set()

    def extend(self, rows: list[tuple[Example, Prompt]]) -> None:
        blocks = []
        for example, prompt in rows:
            fields = prompt.ids, prompt.content, prompt.columns, prompt.template_arguments
            blocks.append(pickle.dumps((fields, example.where)))
            self._offsets.append(self._offsets[-1] + len(blocks[-1]))
            self.column_names.update(prompt.columns)
            self.keys.append(_key(example.words or example.content))  # without task.system_prompt
            self.lengths.append(len(prompt.ids))
            self._digest.update(_AS_JSON.encode((prompt.content, prompt.columns)).encode())
        try:
            self._file.seek(0, os.SEEK_END)
            self._file.write(b"".join(blocks))
            self._file.flush()
        except OSError as error:
            raise BadInput(
                f"Cannot keep the encoded prompts in {tempfile.gettempdir()}: {error.strerror}. "
                "Free some space there, or set TMPDIR to a folder with room."
            ) from None

    def digest(self) -> bytes:
        """Of the prompts' text and columns, wherever the file lies."""
        return self._digest.digest()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Prompt:
        return self.row(index)[0]

    def row(self, index: int) -> tuple[Prompt, str]:
        """A prompt, and its place in the source."""
        start, end = self._offsets[index : index + 2]
        self._file.seek(start)
        fields, where = pickle.loads(self._file.read(end - start))
        return Prompt(*fields), where


def _key(content: Content) -> int:
    words = " ".join(all_text(content).split()).encode()
    return int.from_bytes(hashlib.blake2b(words, digest_size=8).digest(), "big")
