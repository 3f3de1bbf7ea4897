"""Pictures of real tokens, in HTML so that any script and any symbol displays as text."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from IPython.display import HTML
from torch import Tensor

from dspark_mini.completion import Completion
from dspark_mini.evaluation.collisions import Fork
from dspark_mini.model.tokenizer import Tokenizer
from dspark_mini.viz.interactive import stepper
from dspark_mini.viz.style import BLUE, KINDS, SMALL, TAGS, as_text, caption, card, grid


def chip(text: str, kind: str = "plain") -> str:
    """One token. A line break shows as ↵, and a token that is only part of a character as ◌."""
    fill, _, cue = KINDS[kind]
    text = re.sub(r"[\x00-\x1f]", lambda m: "↵" if m[0] == "\n" else repr(m[0])[1:-1], text)
    style = (
        f"display:inline-block;white-space:pre;font:{SMALL}/1.5 ui-monospace,monospace;"
        f"text-decoration:none;padding:0 2px;margin:2px 1px;border-radius:3px;"
        f"background:{fill};{cue}"
    )
    tag = TAGS.get(kind, "span")
    return f'<{tag} title="{kind}" style="{style}">{as_text(text or "◌")}</{tag}>'


def chips(
    tokenizer: Tokenizer, token_ids: Sequence[int], kinds: str | Sequence[str] = "plain"
) -> str:
    """A run of tokens, of one kind or of one kind each."""
    kinds = [kinds] * len(token_ids) if isinstance(kinds, str) else kinds
    return "".join(map(chip, tokenizer.pieces(token_ids), kinds))


def legend(kinds: Iterable[str]) -> str:
    """A key to the given kinds of token."""
    used = set(kinds)
    key = " ".join(chip(kind, kind) for kind in KINDS if kind in used)
    return f'<div style="margin-top:8px;border-top:1px solid #e4e7eb;padding-top:6px">{key}</div>'


def show_tokens(tokenizer: Tokenizer, rows: Mapping[str, tuple[Sequence[int], str]]) -> HTML:
    """Labelled runs of tokens, from ``{label: (token ids, kind)}``."""
    cells = [[as_text(label), chips(tokenizer, *row) or "nothing"] for label, row in rows.items()]
    return card(grid(cells))


def show_completion(tokenizer: Tokenizer, completion: Completion) -> HTML:
    """A response, with each token marked by its fate."""
    pieces = zip(tokenizer.pieces(completion.token_ids), completion.fates, strict=True)
    text = "".join(chip(piece, fate) + _line_break(piece) for piece, fate in pieces)
    passes = 1 + sum(fate != "accepted" for fate in completion.fates[:-1])
    summary = f"{len(completion.token_ids)} tokens from {passes} target passes"
    return card(text + legend(completion.fates) + caption(summary))


def _line_break(piece: str) -> str:
    """A token can hold a line break and the next line's indent, so the indent is drawn again."""
    _, newline, after = piece.rpartition("\n")
    indent = len(after) - len(after.lstrip(" "))
    return f'<br><span style="padding-left:{indent}ch"></span>' if newline else ""


def _round_rows(tokenizer: Tokenizer, completion: Completion, index: int) -> list[list[str]]:
    """The context, draft, verdicts and gain of one round, each with its label."""
    start, this = 1 + sum(completion.round_lengths[:index]), completion.rounds[index]
    context, gained = completion.token_ids[:start][-10:], slice(start, start + this.gained)
    verdicts = ["accepted"] * this.accepted + ["rejected"] + ["unverified"] * len(this.guesses)
    return [
        ["so far", chips(tokenizer, context, ["plain"] * (len(context) - 1) + ["anchor"])],
        ["draft", chips(tokenizer, this.guesses, "drafted") or "no guess"],
        ["verify", chips(tokenizer, this.guesses, verdicts) or "nothing to check"],
        ["commit", chips(tokenizer, completion.token_ids[gained], completion.fates[gained])],
    ]


def show_rounds(tokenizer: Tokenizer, completion: Completion, limit: int = 16) -> HTML:
    """A slider through the first rounds of a response.

    It opens on the first one in which a guess passes and another fails.
    """
    rounds = completion.rounds[:limit]
    frames = {
        f"Round {i + 1}: {r.accepted} of {len(r.guesses)} accepted, {r.gained} gained": grid(
            _round_rows(tokenizer, completion, i)
        )
        for i, r in enumerate(rounds)
    }
    mixed = (i for i, r in enumerate(rounds) if 0 < r.accepted < len(r.guesses))
    return stepper(frames, next(mixed, 0), legend(KINDS), "Round")


def show_copies(tokenizer: Tokenizer, completion: Completion, limit: int = 16) -> HTML:
    """A slider through the rounds in which n-gram lookup had a guess, with where it found it."""
    frames, hits = {}, list[int]()
    for i, r in [(i, r) for i, r in enumerate(completion.rounds) if r.guesses][:limit]:
        text = completion.sequence[
            : len(completion.prompt_ids) + 1 + sum(completion.round_lengths[:i])
        ]
        source = _source(text, r.guesses)
        before, copied = text[max(0, source - 4) : source], text[source:][: len(r.guesses)]
        kinds = ["plain"] * (len(before) - 1) + ["anchor"] + ["drafted"] * len(copied)
        rows = _round_rows(tokenizer, completion, i)
        rows.insert(1, ["earlier", chips(tokenizer, before + copied, kinds)])
        title = (
            f"Round {i + 1}: copied from {len(text) - source} tokens back, {r.accepted} accepted"
        )
        frames[title] = grid(rows)
        hits.append(r.accepted)
    if not frames:
        return card("Lookup had no guess in any round.")
    return stepper(frames, hits.index(max(hits)), legend(KINDS), "Round")


def _source(text: Sequence[int], guesses: Sequence[int]) -> int:
    """Where ``guesses`` start in ``text``: the latest place after the longest match of its end."""

    def fit(start: int) -> tuple[bool, int, int]:
        copy = [*text[start:], *guesses][: len(guesses)]
        pairs = zip(reversed(text[:start]), reversed(text), strict=False)
        return copy == list(guesses), len(list(takewhile(lambda p: p[0] == p[1], pairs))), start

    return max(range(1, len(text)), key=fit)


def show_one_round(tokenizer: Tokenizer, completion: Completion, index: int) -> HTML:
    """A slider through the stages of one round."""
    rows, this = _round_rows(tokenizer, completion, index), completion.rounds[index]
    titles = [
        "1. The text so far ends in the anchor, the target's latest token.",
        f"2. The drafter guesses the next {len(this.guesses)} tokens, cheaply.",
        f"3. The target checks them all in one pass. The first {this.accepted} hold.",
        f"4. The same pass supplies one more token: {this.gained} for the price of one.",
    ]
    waiting = [[label, chip("…", "unverified")] for label, _ in rows]
    frames = {title: grid(rows[: i + 1] + waiting[i + 1 :]) for i, title in enumerate(titles)}
    return stepper(frames, len(frames) - 1, legend(KINDS), "Stage")


def bar(share: float) -> str:
    """A probability, as a bar and a percentage."""
    style = f"display:inline-block;height:9px;width:{share * 48:.0f}px;background:{BLUE}"
    return f'<span style="white-space:nowrap"><span style="{style}"></span> {share:.0%}</span>'


def likeliest(tokenizer: Tokenizer, probs: Tensor, count: int = 2, kind: str = "plain") -> str:
    """The leading tokens of ``probs [V]``, each with its probability."""
    chances, tokens = (part.tolist() for part in probs.topk(count))
    return " ".join(
        f'<span style="display:inline-block">{chips(tokenizer, [token], kind)} {chance:.0%}</span>'
        for chance, token in zip(chances, tokens, strict=True)
    )


def fork_table(tokenizer: Tokenizer, fork: Fork, drafts: Mapping[str, Tensor]) -> str:
    """Each branch of a fork: what the target says next, and what each q in ``drafts`` says.

    A q is ``[V]`` or ``[W, V]``.
    """
    count = 2 if len(drafts) < 2 else 1
    rows = [
        [f"{chips(tokenizer, [token])} {bar(share)}"]
        + [likeliest(tokenizer, fork.second[branch], count)]
        + [
            likeliest(tokenizer, q.expand_as(fork.second)[branch], count, "drafted")
            for q in drafts.values()
        ]
        for branch, (token, share) in enumerate(
            zip(fork.first.tolist(), fork.shares.tolist(), strict=True)
        )
    ]
    context = f'<div style="margin-bottom:8px">… {chips(tokenizer, fork.tokens[-10:])}</div>'
    return context + grid(rows, ["first token", "then: target", *drafts])


def block_table(
    tokenizer: Tokenizer, tokens: Sequence[int], probs: Tensor, truth: Sequence[int]
) -> str:
    """Each slot's leading guesses from ``probs [K, V]``, beside what the target really wrote."""
    context = chips(tokenizer, tokens[-10:], ["plain"] * (len(tokens[-10:]) - 1) + ["anchor"])
    rows = [
        [str(slot + 1), chips(tokenizer, [token]), likeliest(tokenizer, q, 3, "drafted")]
        for slot, (token, q) in enumerate(zip(truth, probs, strict=False))
    ]
    header = ["slot", "target wrote", "drafter's three likeliest"]
    return f'<div style="margin-bottom:8px">… {context}</div>' + grid(rows, header)
