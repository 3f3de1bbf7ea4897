"""Each table, figure and claim of the paper, with our figure and a verdict computed from it.

A claim is reproduced if we find its direction, with at least three quarters of its size. With the
direction but less of the size, it is partly reproduced.
"""

import pandas as pd

from dspark_mini.evaluation.enumeration import WORLDS, exact_bias
from dspark_mini.evaluation.paper import paper_table
from dspark_mini.evaluation.records import recorded
from dspark_mini.scheduling.costs import Curve
from dspark_mini.scheduling.lossy import LossyGlobalSearch
from dspark_mini.scheduling.prefix import PrefixScheduler

YES, PARTLY, NO, NOT_RUN = "reproduced", "partly", "not at this scale", "not run"
DOMAINS = ["math", "code", "chat"]


def by_size(ours, theirs):
    return YES if ours >= 0.75 * theirs else PARTLY if ours > 0 else NO


def by_count(*holds):
    return YES if all(holds) else PARTLY if any(holds) else NO


def by_parts(*verdicts):
    """A claim of several parts is reproduced if each is, and partly if any is at least partly."""
    return YES if set(verdicts) == {YES} else NO if set(verdicts) == {NO} else PARTLY


def listed(values, form="{:.2f}"):
    return " / ".join(map(form.format, values))


def table_1():
    paper = paper_table().query("target == 'Qwen3-4B'")
    means = paper.groupby("drafter").accepted_length.mean()
    theirs = paper[paper.drafter == "DSpark"].groupby("domain").accepted_length.mean()[DOMAINS]
    table = recorded("table1").query("temperature == 1")
    ours = table.set_index(["drafter", "domain"]).accepted_length
    lengths = ours["dspark"][DOMAINS]
    claim = "Table 1: DSpark's accepted length in math / code / chat"
    yield claim, listed(theirs), listed(lengths), by_parts(*map(by_size, lengths - 1, theirs - 1))

    for rival in ("DFlash", "Eagle3"):
        lead = ours["dspark", "mean"] / ours[rival.lower(), "mean"] - 1
        paper_lead = means.DSpark / means[rival] - 1
        figures = f"{paper_lead:+.0%}", f"{lead:+.0%}"
        yield f"Table 1: its lead over {rival}", *figures, by_size(lead, paper_lead)
    yield "Table 1: larger targets, and Gemma4", "DSpark wins on all", "–", NOT_RUN
    yield "Figure 1: one round", "a diagram", "real rounds, in chapter 2", YES


def figure_2():
    table = recorded("positions").query("temperature == 0.7")
    rates = table.groupby(["drafter", "position"]).conditional.mean().unstack()
    first = rates[1][["dflash", "eagle3"]]
    claim = "Figure 2: the first guess of DFlash / Eagle3"
    verdict = by_size(first.dflash - first.eagle3, (0.88 - 0.81 + 0.72 - 0.53) / 2)
    yield claim, "0.88 / 0.81 (math), 0.72 / 0.53 (chat)", f"{listed(first)} (mean)", verdict
    change = rates[[2, 3, 4]].mean(axis=1) - rates[1]
    found = f"{listed(change[['dflash', 'eagle3']], '{:+.2f}')}, from position 1 to 2–4"
    claim = "Figure 2: along the block, DFlash sinks / Eagle3 climbs"
    yield (
        claim,
        "−0.09 (code) / +0.21 (chat)",
        found,
        by_parts(by_size(-change.dflash, 0.09), by_size(change.eagle3, 0.21)),
    )
    wins = rates.idxmax() == "dspark"
    yield "Figure 2: DSpark is highest", "everywhere", f"at {wins.sum()} of 7", by_count(*wins)


def figures_3_and_4():
    runs = recorded("ablations").query("loss == 'ours' and run_seed == 0")
    depth = runs.set_index(["head", "layers"]).accepted_length
    two, one, five = depth["vanilla", 2], depth["vanilla", 1], depth["none", 5]
    claim = "Figure 3: DSpark with 1 / 2 layers, against DFlash with 5"
    found = f"{listed([one / five - 1, two / five - 1], '{:+.1%}')}, in short runs"
    yield claim, "loses / wins", found, by_count(one < five, two > five)

    blocks = recorded("blocks").set_index(["head", "block_size"])
    gains = blocks.gain["vanilla"][[7, 11, 15]]
    claim, growth = "Figure 4: the lead at blocks of 7 / 11 / 15", gains[15] - gains[7]
    yield claim, "+16% / +22% / +26%", listed(gains, "{:+.1%}"), by_size(growth, 0.26 - 0.16)
    extra = (blocks.accepted_length["rnn"] / blocks.accepted_length["vanilla"] - 1).max()
    claim = "Figure 4: what the RNN head adds"
    yield claim, "little", f"at most {extra:+.1%}, after brief tuning", by_count(extra < 0.03)
    times = recorded("head_time").query("head == 'vanilla' and requests == 8").share
    claim, found = "Figure 4: the head's cost in time", f"{times.min():.1%} to {times.max():.1%}"
    verdict = by_size(1 / times.max(), 1 / 0.013)  # how many heads would fit in a round
    yield claim, "0.2% to 1.3%, 128 requests", f"{found}, 8 requests", verdict


def figures_5_and_6():
    rates = recorded("thresholds").pivot(index="domain", columns="threshold").acceptance_rate
    before, after = rates.loc[DOMAINS, 0.0], rates.loc[DOMAINS, 0.9]
    found = f"{listed(before, '{:.0%}')} to {listed(after, '{:.0%}')}"
    claim = "Figure 5: acceptance rate in math / code / chat, as the threshold goes from 0 to 0.9"
    rises = map(by_size, after - before, [0.93 - 0.77, 0.92 - 0.68, 0.96 - 0.46])
    yield claim, "77% / 68% / 46% to 93% / 92% / 96%", found, by_parts(*rises)

    table = recorded("calibration").set_index("position").loc[list("1357")]
    claim = "Figure 6: ECE at positions 1 / 3 / 5 / 7, before and after STS"
    found = f"{listed(100 * table.ece_before, '{:.1f}')} to {listed(100 * table.ece, '{:.1f}')}%"
    theirs = [5.7, 8.2, 5.8, 3.3], [2.0, 1.7, 0.8, 0.4]
    cut = 1 - table.ece.sum() / table.ece_before.sum(), 1 - sum(theirs[1]) / sum(theirs[0])
    yield claim, " to ".join(listed(x, "{:.1f}") for x in theirs) + "%", found, by_size(*cut)
    auc = [0.82, 0.81, 0.86, 0.91]
    verdict = by_size(table.auc.mean() - 0.5, sum(auc) / 4 - 0.5)
    yield "Figure 6: AUC at those positions", listed(auc), listed(table.auc), verdict


def figures_7_and_8():
    load = recorded("load").pivot(index="concurrency", columns="policy")
    gain = load.throughput.default / load.throughput["1"] - 1
    found = f"{gain.iloc[0]:+.0%} at 1 request, {gain.iloc[-1]:+.0%} at {gain.index[-1]}"
    claim = "Figure 7: throughput over a one-token drafter"
    yield claim, "+51% at 80 tokens/s a user", found, by_size(gain.max(), 0.51)
    claim = "Figure 7: DeepSeek-V4 in production"
    yield (
        claim,
        "up to +661%; users of its two models 60% to 85% and 57% to 78% faster",
        "simulated in chapter 11",
        NOT_RUN,
    )
    first, last = load.verified_per_request["async"].iloc[[0, -1]]
    claim = "Figure 8: tokens verified for each request fall with load"
    verdict = by_size(1 - last / first, 1 - 3.5 / 5.25)
    yield claim, "5.25 to 3.5", f"{first:.1f} to {last:.1f}", verdict


def appendix():
    cliff, world = Curve([1, 0.5, 0.45]), WORLDS["one request"]
    bias = [exact_bias(kind(cliff), world) for kind in (LossyGlobalSearch, PrefixScheduler)]
    claim = "Appendix A: the bias of a global search / of Algorithm 1"
    verdict = by_count(abs(bias[0] - 0.15) < 1e-9, bias[1] < 1e-9)
    yield claim, "0.15 / 0", f"{listed(bias)}, by enumeration", verdict


def claims():
    """A row for each claim."""
    parts = table_1, figure_2, figures_3_and_4, figures_5_and_6, figures_7_and_8, appendix
    rows = [row for part in parts for row in part()]
    table = pd.DataFrame(rows, columns=["Claim", "The paper", "Ours", "Verdict"])
    return table[["Claim", "Verdict", "Ours", "The paper"]]
