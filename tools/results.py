"""Fill in the tables of the results page from ``data/results``: ``make sync``.

Each lies between ``<!-- table: NAME -->`` and ``<!-- end -->``, where NAME is a function here.
"""

import re

import pandas as pd

from dspark_mini.evaluation.records import recorded, where
from dspark_mini.storage import DATA
from tools import ROOT, claims

PAGE = ROOT / "book/reference/results.md"
NAMES = {"ngram": "n-gram", "eagle3": "Eagle3", "dflash": "DFlash", "dspark": "DSpark"}
NAMES["dspark, whole block"] = "DSpark, whole block"
HEADINGS = {"temperature": "T", "ram_gib": "memory"}  #: Short ones let a table fit a phone.


def markdown(table, source=None):
    """A table, under the sentence that says where its ``source`` was recorded."""
    header = [HEADINGS.get(name, name).replace("_", " ") for name in table]
    rows = [header, ["---"] * table.shape[1], *table.itertuples(index=False)]
    text = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
    return text if source is None else f"{where(source)}\n\n{text}"


def spans(table, form):
    """Each row as text. ``form`` sees it as ``{0}``."""
    return [form.format(row) for row in table.itertuples()]


def verdicts():
    return markdown(claims.claims())


def accepted_length():
    table = recorded("table1").replace({"drafter": NAMES}).sort_values("temperature", kind="stable")
    table["cell"] = spans(table, "{0.accepted_length:.2f} ({0.low:.2f}–{0.high:.2f})")
    wide = table.groupby(["temperature", "drafter"], sort=False).cell.agg(list).apply(pd.Series)
    wide.columns = table.domain.unique()
    wide["loops"] = spans(table[table.domain == "mean"], "{0.looping:.1%}")
    return markdown(wide.reset_index(), table)


def _race(table, *labels):
    """Each decoder against plain decoding, and against the fastest mode of transformers."""
    groups = [table[label] for label in labels] or [0] * len(table)
    theirs = table.tokens_per_s.where(table.decoder.str.startswith("transformers"))
    shown = table[[*labels, "decoder"]].replace({"decoder": NAMES})
    shown["tokens/s (95% interval)"] = spans(
        table, "{0.tokens_per_s:.0f} ({0.low:.0f}–{0.high:.0f})"
    )
    shown["against plain"] = spans(table, "{0.speedup:.2f}")
    if theirs.notna().any():
        against = table.tokens_per_s / theirs.groupby(groups).transform("max")
        shown["against transformers"] = against.map("{:.2f}".format)
    return markdown(shown, table)


def speed():
    """The speed-up, beside what chapter 1's equation makes of the columns before it."""
    table = recorded("speed")
    shown = table[["decoder"]].replace({"decoder": NAMES})
    shown["τ"] = spans(table, "{0.accepted_length:.2f}")
    for part in ("draft", "round"):
        shown[f"{part} (ms)"] = spans(table, f"{{0.{part}_ms:.1f}}")
    rate = table.accepted_length / table.round_ms
    shown["speed-up"] = (rate / rate[0]).map("{:.2f}".format)
    shown["with prefill"] = _ratio(table, "speedup")
    shown["against DSpark"] = _ratio(table, "against_rival")
    return markdown(shown, table)


def race():
    return _race(
        pd.concat(map(recorded, ["race_greedy", "race"]), ignore_index=True), "temperature"
    )


def race_float32():
    return _race(recorded("race_float32"))


def long():
    return _race(recorded("long"), "prompt_tokens", "new_tokens")


def lookup():
    table = recorded("lookup").replace({"drafter": NAMES})
    shown = table[["drafter"]].assign(
        **{"accepted length": spans(table, "{0.accepted_length:.2f} ({0.low:.2f}–{0.high:.2f})")}
    )
    gains = spans(table, "{0.gain:+.1%} ({0.gain_low:+.1%} to {0.gain_high:+.1%})")
    return markdown(shown.assign(**{"gain over DSpark": ["", *gains[1:]]}), table)


def classic():
    table = recorded("classic")
    length = table.accepted_length.iloc[-1]
    return f"{_race(table)}\n\nThe small model's accepted length is {length:.2f}, from blocks of 4."


def rounds():
    table = recorded("race").dropna(subset="round_ms")
    plain, rest = table.iloc[0], table.round_ms[1:] / table.round_ms.iloc[0]
    return (
        f"At temperature 0.7, a plain round took {plain.round_ms:.1f} ms, and reading the target's "
        f"weights once took {plain.weights_ms:.1f} ms. A round with guesses cost "
        f"{rest.min():.1f} to {rest.max():.1f} plain ones."
    )


def load():
    table = recorded("load")
    speeds = table.pivot(index="concurrency", columns="policy", values="throughput")
    fixed = speeds.drop(columns=["prefix", "async", "default"])
    shown = speeds[["plain", "1", "fixed", "prefix", "async", "default"]].round().astype(int)
    shown.columns = ["plain", "length 1", "whole block", "Alg. 1", "async", "default"]
    shown["÷ best fixed"] = (speeds.default / fixed.max(axis=1)).map("{:.2f}".format)
    error = (table.simulated / table.throughput - 1).abs().max()
    return (
        f"{markdown(shown.reset_index(names='R'), table)}\n\n"
        f"Scheduling took at most {table.scheduling_share.max():.1%} of a round. The simulator "
        f"predicted all {len(table)} throughputs to within {error:.0%}."
    )


def _ratio(table, name):
    """A ratio with its interval, or a dash where it was not measured."""
    cells = spans(table, f"{{0.{name}:.2f}} ({{0.{name}_low:.2f}}–{{0.{name}_high:.2f}})")
    return [cell if "nan" not in cell else "–" for cell in cells]


def serving():
    """The default's rows of ``dspark load``."""
    table = recorded("serving").query("policy == 'default'")
    shown = table[["concurrency"]].rename(columns={"concurrency": "requests"})
    shown["tokens/s"] = table.throughput.round().astype(int)
    labels = {"plain": "plain", "fixed": "the best fixed length", "transformers": "transformers"}
    for baseline, label in labels.items():
        if f"against_{baseline}" in table:
            shown[f"against {label}"] = _ratio(table, f"against_{baseline}")
    return markdown(shown, table)


def rehearsal():
    table = recorded("rehearsal")
    return markdown(table[["stage", "seconds", "ram_gib"]].round(1), table)


def prepared():
    table = recorded("prepared")
    first, fastest = table.iloc[0], table.loc[table.tokens_per_s[1:].idxmax()]
    shown = table[["drafter"]].replace({"drafter": NAMES})
    shown["accepted length"] = spans(table, "{0.accepted_length:.2f} ({0.low:.2f}–{0.high:.2f})")
    gains = spans(table, "{0.gain:+.0%} ({0.gain_low:+.0%} to {0.gain_high:+.0%})")
    shown["gain over n-gram"] = ["", *gains[1:]]
    shown["tokens/s"] = spans(table, "{0.tokens_per_s:.0f}")
    shown["against plain"] = spans(table, "{0.speedup:.2f}")
    return (
        f"{markdown(shown, table)}\n\n"
        f"It took {first.minutes:.1f} of its {first.budget:g} minutes, and trained each drafter "
        f"for {first.steps:,} steps on {first.responses:,} responses. The fastest of them is "
        f"`{fastest.drafter}`, whose accepted length differs from n-gram's by {fastest.gain:+.0%}."
    )


def commands():
    tables = {}
    for path in sorted(DATA.glob("results/*.csv")):
        for command in pd.read_csv(path).command.unique():
            tables.setdefault(f"`{command}`", []).append(f"`{path.stem}`")
    rows = [(", ".join(names), command) for command, names in tables.items()]
    return markdown(pd.DataFrame(rows, columns=["Table", "Command"]))


def page_text():
    """The page, with every table brought up to date."""
    return re.sub(
        r"(?s)<!-- table: (\w+) -->.*?<!-- end -->",
        lambda match: f"<!-- table: {match[1]} -->\n\n{globals()[match[1]]()}\n\n<!-- end -->",
        PAGE.read_text(encoding="utf-8"),
    )


if __name__ == "__main__":
    PAGE.write_text(page_text(), encoding="utf-8")
