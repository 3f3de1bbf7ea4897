"""Text to token ids and back, through the target's own tokenizer and chat template."""

import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from dspark_mini.errors import DSparkError
from dspark_mini.prompts import Content, check_conversation
from dspark_mini.storage import digest

_FILES = ("tokenizer*.json", "*_tokens*.json", "chat_template.*")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_BROKEN = "\ufffd"  #: What the bytes of an unfinished or invalid character decode to.


class Tokenizer:
    """The tokenizer in a model folder, loaded on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        """Whether the folder has a tokenizer. Without one, a target works on token ids."""
        return (self.folder / "tokenizer.json").is_file()

    @cached_property
    def identity(self) -> str:
        """A hash of the tokenizer's files, its chat template included."""
        files = [file for pattern in _FILES for file in self.folder.glob(pattern)]
        return digest({file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files})

    @cached_property
    def _backend(self) -> Any:
        if not self.exists:
            raise DSparkError(f"{self.folder} has no tokenizer.json: give token ids, not text.")
        from transformers import PreTrainedTokenizerFast  # slow to import, and not always needed

        try:
            return PreTrainedTokenizerFast.from_pretrained(self.folder, local_files_only=True)
        except Exception as error:  # the tokenizers library raises bare exceptions
            raise DSparkError(f"Cannot read the tokenizer in {self.folder}: {error}") from None

    def encode(self, text: str) -> list[int]:
        """The ids of ``text`` exactly as written, with no template."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DSparkError(
                f"The text is not valid Unicode at character {error.start}."
            ) from None
        return list(self._backend.encode(text, add_special_tokens=False, verbose=False))

    def encode_raw(self, text: str) -> list[int]:
        """The ids of ``text`` as the start of a document: after any BOS token."""
        token_ids = self.encode(text)
        marked = self._backend.backend_tokenizer.encode(text)
        opening = marked.ids[: [*marked.special_tokens_mask, 0].index(0)]
        return token_ids if token_ids[: len(opening)] == opening else opening + token_ids

    def chat_text(self, prompt: Content) -> str:
        """A user's turn or a conversation, then the opening of the reply, with thinking off."""
        if isinstance(prompt, str):
            return self._template([{"role": "user", "content": prompt}])
        messages = check_conversation(prompt)
        if messages[-1]["role"] not in ("user", "tool"):
            raise DSparkError(
                f"A conversation must end with the turn to answer, from 'user' or 'tool', "
                f"not from {messages[-1]['role']!r}."
            )
        # A template skips the roles that it does not know, so see whether a mark in each survives.
        marks = [message | {"content": f"(mark {i})"} for i, message in enumerate(messages)]
        marked = self._template(marks)
        for mark in marks:
            if mark["content"] not in marked and not mark.get("tool_calls"):
                raise DSparkError(
                    f"The chat template in {self.folder} leaves out a {mark['role']!r} message."
                )
        return self._template(messages)

    def _template(self, messages: list[dict[str, Any]]) -> str:
        if not self._backend.chat_template:
            raise DSparkError(f"{self.folder} has no chat template: give raw text or token ids.")
        options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
        try:
            return str(self._backend.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise DSparkError(f"The chat template in {self.folder} failed: {error}") from None

    def encode_chat(self, prompt: Content) -> list[int]:
        """The ids of :meth:`chat_text`."""
        return self.encode(self.chat_text(prompt))

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        """The text of ``token_ids``."""
        backend = self._backend.backend_tokenizer
        return str(backend.decode(list(token_ids), skip_special_tokens=not keep_special))

    def text_so_far(self, token_ids: Sequence[int]) -> str:
        """The text of a growing reply, as far as no later token can change it."""
        end = len(token_ids)
        while end and not self._settles(token_ids[end - 1]):
            end -= 1
        return self.decode(token_ids[:end]).rstrip(_BROKEN)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Each token's text, for display. A character split over tokens goes to the last."""
        tokens = [self._word, *token_ids]  # after a word, a token keeps its leading space
        whole = self.decode(tokens, keep_special=True)
        pieces, shown = [], 0
        for end in range(1, len(tokens) + 1):
            text = self.decode(tokens[:end], keep_special=True).rstrip(_BROKEN)
            pieces.append(text[shown:] if whole.startswith(text) else "")
            shown += len(pieces[-1])
        return pieces[1:]

    def _settles(self, token: int, keep_special: bool = False) -> bool:
        """Whether ``token`` ends a run of SentencePiece's byte tokens, such as ``<0x0A>``.

        A run is decoded as a whole, and one bad byte spoils all of it. Skipped tokens end nothing.
        """
        name = self._backend.backend_tokenizer.id_to_token(token)
        skipped = name is None or (token in self._special and not keep_special)
        return not (skipped or _BYTE_TOKEN.fullmatch(name))

    @cached_property
    def _special(self) -> set[int]:
        added = self._backend.backend_tokenizer.get_added_tokens_decoder()
        return {token for token, entry in added.items() if entry.special}

    @cached_property
    def _word(self) -> int:
        tokens = range(self._backend.backend_tokenizer.get_vocab_size())
        return next((t for t in tokens if self._settles(t) and self.decode([t]).isalnum()), 0)


class TextStream:
    """Decodes one token at a time. Joined, its results are the decoding of the whole reply."""

    def __init__(self, tokenizer: Tokenizer, keep_special: bool = False) -> None:
        self._tokenizer, self._keep_special = tokenizer, keep_special
        self._shown: list[int] = []  # the last tokens given out, which the next are read after
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The text that ``token`` makes final, which may be empty."""
        self._held.append(token)
        if not self._tokenizer._settles(token, self._keep_special):
            return ""
        return "" if self._held_text().endswith(_BROKEN) else self.flush()

    def flush(self) -> str:
        """The text that is still held back. Call it when the reply has ended."""
        text = self._held_text()
        self._shown, self._held = self._held, []
        return text

    def _held_text(self) -> str:
        before = self._tokenizer.decode(self._shown, self._keep_special)
        return self._tokenizer.decode(self._shown + self._held, self._keep_special)[len(before) :]
