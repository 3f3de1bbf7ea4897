"""Fetch the 160 public prompts that the recorded tables are measured on: ``make public-prompts``.

They are picked out of each benchmark by their hashes, which are in ``public_prompts.json``. So a
source that has changed gives an error, and never other prompts.
"""

import hashlib
import json
import sys
from pathlib import Path
from urllib.request import urlopen

from dspark_mini import DSparkError
from dspark_mini.prompts import Prompt, read_prompts, write_prompt_file
from dspark_mini.storage import read_json

GITHUB = "https://raw.githubusercontent.com"
BOXED = "\nPlease reason step by step, and put your final answer within \\boxed{}."
#: For each domain: its file in DeepSpec's ``eval_datasets/``, and the benchmark's own.
SOURCES = {
    "math": ("gsm8k.jsonl", "openai/grade-school-math/master/grade_school_math/data/test.jsonl"),
    "code": ("mbpp.jsonl", "google-research/google-research/master/mbpp/sanitized-mbpp.json"),
    "chat": (
        "mt-bench.jsonl",
        "lm-sys/FastChat/main/fastchat/llm_judge/data/mt_bench/question.jsonl",
    ),
}
HASHES = Path(__file__).with_suffix(".json")
MOST_BYTES = 2**24


def hashed(text):
    return hashlib.sha256(text.strip().encode()).hexdigest()[:10]


def downloaded(url):
    """The prompts of a benchmark, worded as DeepSpec words them."""
    try:
        with urlopen(url, timeout=30) as response:
            text = response.read(MOST_BYTES).decode()
        whole = url.endswith(".json")
        rows = json.loads(text) if whole else map(json.loads, text.strip().split("\n"))
        return [
            row["question"] + BOXED if "question" in row else row.get("prompt") or row["turns"][0]
            for row in rows
        ]
    except (OSError, ValueError, KeyError) as error:
        advice = "Name a copy of DeepSpec's eval_datasets folder instead, with FROM=folder."
        raise DSparkError(f"Cannot read {url}: {error}. {advice}") from None


def fetch(out, folder=None, host=GITHUB):
    """Write ``math.jsonl``, ``code.jsonl`` and ``chat.jsonl`` into ``out``, if it lacks them."""
    for domain, wanted in read_json(HASHES).items():
        path, (file, address), wanted = out / f"{domain}.jsonl", SOURCES[domain], wanted.split()
        if path.exists() and [hashed(p.text) for p in read_prompts(path)] == wanted:
            continue
        source = folder / file if folder else f"{host}/{address}"
        texts = [p.text for p in read_prompts(source)] if folder else downloaded(source)
        found = {hashed(text): text for text in texts}
        if missing := [key for key in wanted if key not in found]:
            raise DSparkError(
                f"{source} lacks {len(missing)} of the {len(wanted)} {domain} prompts."
            )
        write_prompt_file(path, [Prompt(found[key], domain) for key in wanted])


if __name__ == "__main__":
    try:
        fetch(*map(Path, sys.argv[1:]))
    except DSparkError as error:
        sys.exit(str(error))
    print(f"The public prompts are in {sys.argv[1]}.")
