"""One prompt: a user's turn or a whole conversation, and the split that it falls in."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dspark_mini.errors import DSparkError
from dspark_mini.storage import digest

Split = Literal["train", "validation", "test"]
#: Messages, each with a ``role`` and a ``content``.
Conversation = Sequence[Mapping[str, Any]]
#: What a target is asked: one user's turn, or a conversation.
Content = str | Conversation


@dataclass(frozen=True, slots=True)
class Prompt:
    """What a target is asked, and the domain under which it is reported.

    Attributes:
        text: The first user turn. Give :attr:`content` to a target, since there may be more.
        domain: The group that it is reported in.
        conversation: Every message, as JSON, if there is more than ``text``. :meth:`of` sets it.
    """

    text: str
    domain: str
    conversation: str = ""

    @staticmethod
    def of(content: Content, domain: str) -> "Prompt":
        """A prompt from text, or from a conversation up to its last user turn."""
        if isinstance(content, str):
            return Prompt(content.strip(), domain)
        messages = check_conversation(content)
        turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
        first, asked = messages[turns[0]], messages[: turns[-1] + 1]
        if asked == [{"role": "user", "content": first["content"]}]:
            return Prompt.of(first["content"], domain)
        try:
            return Prompt(first["content"].strip(), domain, json.dumps(asked, ensure_ascii=False))
        except TypeError as error:
            raise DSparkError(f"A conversation must be made of JSON values: {error}.") from None

    @property
    def content(self) -> str | list[dict[str, Any]]:
        """The whole prompt: text, or a list of messages that ends with a user's turn."""
        return json.loads(self.conversation) if self.conversation else self.text

    @property
    def split(self) -> Split:
        """94% train, 3% validation and 3% test, by a hash of the text, so order cannot matter.

        Conversations that open with the same user turn fall in the same split.
        """
        bucket = int(digest(self.text), 16) % 100
        return "test" if bucket < 3 else "validation" if bucket < 6 else "train"


def check_conversation(conversation: Conversation) -> list[dict[str, Any]]:
    """A copy of the messages in which each ``content`` is one string. Other keys are kept."""
    if not isinstance(conversation, list | tuple):
        kind = type(conversation).__name__
        raise DSparkError(f"A conversation must be a list of messages, not {kind}.")
    messages = [_message(number, message) for number, message in enumerate(conversation, 1)]
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise DSparkError("The conversation has no text with the role 'user'.")
    return messages


def _message(number: int, message: Any) -> dict[str, Any]:
    match message:
        case {"role": str(role), "content": str(text)}:
            pass
        case {"role": str(role), "content": [*parts]}:
            text = "\n".join(_part(number, part) for part in parts)
        case {"role": str(role), "tool_calls": [_, *_]} if message.get("content") is None:
            text = ""
        case _:
            raise DSparkError(f"Message {number} needs a 'role' and a 'content', both text.")
    others = sorted(message.keys() - {"role", "content"}, key=str)  # so equal messages look equal
    return {"role": role.strip().lower(), "content": text} | {key: message[key] for key in others}


def _part(number: int, part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
    raise DSparkError(f"Message {number} has a part that is not text, of type {kind!r}.")


def first_per_domain(prompts: Iterable[Prompt], count: int | None) -> list[Prompt]:
    """Keep the first ``count`` prompts of each domain, in their order."""
    seen: dict[str, int] = defaultdict(int)
    kept = []
    for prompt in prompts:
        seen[prompt.domain] += 1
        if count is None or seen[prompt.domain] <= count:
            kept.append(prompt)
    return kept
