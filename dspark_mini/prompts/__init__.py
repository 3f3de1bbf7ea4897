"""Prompts and conversations, their files, and their split into training and held-out sets."""

from dspark_mini.prompts.files import (
    read_prompt_files,
    read_prompts,
    shipped_prompts,
    write_prompt_file,
)
from dspark_mini.prompts.prompt import (
    Content,
    Conversation,
    Prompt,
    Split,
    check_conversation,
    first_per_domain,
)

__all__ = [
    "Content",
    "Conversation",
    "Prompt",
    "Split",
    "check_conversation",
    "first_per_domain",
    "read_prompt_files",
    "read_prompts",
    "shipped_prompts",
    "write_prompt_file",
]
