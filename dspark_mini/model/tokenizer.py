"""Text to token ids and back, through the target's own tokenizer and chat template."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from dspark_mini.errors import DSparkError


class Tokenizer:
    """The tokenizer in a model folder, loaded on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        """Whether the folder has a tokenizer. Without one, a target works on token ids."""
        return (self.folder / "tokenizer.json").is_file()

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

    def chat_text(self, prompt: str) -> str:
        """``prompt`` as a user's turn, followed by the opening of the reply, with thinking off."""
        if not self._backend.chat_template:
            raise DSparkError(f"{self.folder} has no chat template: give token ids, not text.")
        turn = [{"role": "user", "content": prompt}]
        options = {"add_generation_prompt": True, "enable_thinking": False, "tokenize": False}
        return str(self._backend.apply_chat_template(turn, **options))

    def encode_chat(self, prompt: str) -> list[int]:
        """The ids of :meth:`chat_text`."""
        return self.encode(self.chat_text(prompt))

    def decode(self, token_ids: Sequence[int], keep_special: bool = False) -> str:
        """The text of ``token_ids``."""
        backend = self._backend.backend_tokenizer
        return str(backend.decode(list(token_ids), skip_special_tokens=not keep_special))

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Each token's text, for display. A character split over tokens goes to the last."""
        stream = TextStream(self, keep_special=True)
        return [stream.push(token) for token in token_ids]


class TextStream:
    """Decodes one token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, keep_special: bool = False) -> None:
        from tokenizers.decoders import DecodeStream

        self._backend = tokenizer._backend.backend_tokenizer
        self._stream = DecodeStream(skip_special_tokens=not keep_special)

    def push(self, token: int) -> str:
        """The text that ``token`` completes, which may be empty."""
        return self._stream.step(self._backend, token) or ""
