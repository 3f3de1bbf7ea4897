"""What the chapters say about their results, held against the outputs that they publish.

When a new run fails one of these, rewrite the sentence, and then its check.
"""

import pytest
from published import CLAIMS, claim, page
from pytest import approx

from dspark_mini.evaluation.records import recorded


def lengths(temperature):
    """Table 1, which chapters 6 and 7 plot: a row for each domain, a column for each drafter."""
    table = recorded("table1").query("temperature == @temperature")
    return table.pivot(index="domain", columns="drafter", values="accepted_length")


def positions():
    """Figure 2, which chapter 7 plots: a row for each domain and position."""
    table = recorded("positions").query("temperature == 0.7")
    return table.pivot(index=["domain", "position"], columns="drafter", values="conditional")


def speed_ups(shown, cell):
    """A scoreboard's third column of numbers."""
    return shown.table(cell).iloc[:, 2]


@claim("intro", "The same model writes the same words twice")
def _(shown):
    race = shown.chart("race")
    assert shown.said("race", "both write the same # tokens") == [race.plain.passes]
    assert race.DSpark.seconds < race.plain.seconds


@claim(1, "a few tokens cost little more than one")
def _(shown):
    ms = shown.chart("cell-17")["in one pass"]
    assert ms["4"] < 1.25 * ms["1"]


@claim(1, "A language model can read a hundred tokens in far less time")
def _(shown):
    assert shown.said("cell-14", "Reading is # times faster")[0] >= 3


@claim(1, "so the ratio rises with the context")
def _(shown):
    short, long = shown.said("cell-35", "cost # times one")
    assert short < long


@claim(2, 'Redrawing from $p$ gives "dog" a second chance')
def _(shown):
    bars = shown.chart("cell-19")
    assert bars.residual.values == approx(bars["target p"].values, abs=0.01)
    assert bars["redraw from p"].dog > bars["target p"].dog + 0.04


@claim(2, "It falls short of the accepted length")
def _(shown):
    assert speed_ups(shown, "cell-36")["n-gram"] < shown.table("cell-36").iloc[1, 0]


@claim(2, "greedy figures flatter every drafter")
def _(shown):
    greedy, warm, hot = shown.said("cell-45", "accepted length #")
    assert greedy > warm > hot and (lengths(0) > lengths(0.7)).loc["mean"].all()


@claim(3, "Lookup saves next to nothing here")
def _(shown):
    tokens, passes = shown.said("cell-3", "# tokens from # target passes")
    assert passes > 0.9 * tokens


@claim(3, "The loss is largest where the target is in doubt")
def _(shown):
    mean, sure, doubtful = shown.said("cell-20", "passes #%")
    assert doubtful < mean < sure


@claim(3, "Doubt, and collisions with it, grow with the temperature")
def _(shown):
    greedy, warm, hot = shown.said("cell-30", "passes #%")
    assert 100 == greedy > warm > hot


@claim(4, "DFlash is accepted far more than lookup, but the clock shows less of a lead")
def _(shown):
    ratio = shown.table("cell-30").loc["DFlash"] / shown.table("cell-30").loc["n-gram"]
    assert ratio["accepted length"] > max(1.3, ratio["speed-up"])


@claim(4, "Lookup usually misses at once, but a copy that has started well tends to go on")
def _(shown):
    rates = shown.chart("cell-32")["n-gram"]
    assert rates["1"] < 0.5 < rates["3":].mean()


@claim(4, "Its second slot ought to do better still")
def _(shown):
    rates = shown.chart("cell-32")
    assert 2 * rates["n-gram"]["1"] < rates.DFlash["1"] > rates.DFlash["2"]


@claim(4, "with no features the drafter is left with the anchor alone")
def _(shown):
    whole, no_early, *no_other, without_all = shown.said("cell-41", ": #")
    assert no_early == approx(whole, abs=0.1)
    assert without_all < 1.2 < min(no_other) and max(no_other) < whole - 0.1


@claim(5, "here it has barely started")
def _(shown):
    paper, small, shipped = shown.table("cell-34").iloc[:, -1]
    assert paper < small < shipped


@claim(5, "the fall at its start is no fault")
def _(shown):
    overlap = shown.chart("cell-37").shipped.dropna()
    done = overlap.index.astype(float) / overlap.index.astype(float).max()
    early, before, after = (overlap[abs(done - at) < 0.02].mean() for at in (0.15, 0.68, 0.8))
    assert overlap.iloc[0] > early + 0.03 and after > before + 0.05


@claim(5, "A minute of training buys few accepted tokens")
def _(shown):
    accepted = shown.table("cell-39")["accepted length"]
    assert accepted["DFlash, trained here"] < 1.5 < accepted["DFlash"]


@claim(5, "it gains little or is even confused by it")
def _(shown):
    honest, leaking = shown.said("cell-49", "is #, and # with")
    assert leaking < honest + 0.02


@claim(6, "The gain is where it should be, at the forks with most collisions")
def _(shown):
    bars = shown.chart("cell-18")
    gain = bars.DSpark - bars.DFlash
    most, fewest = (gain.filter(like=word).item() for word in ("most", "fewest"))
    assert 0 < -2 * fewest < most


@claim(6, "our head recovers hardly any of the gain")
def _(shown):
    rate = {n: shown.said("cell-38", f"{n} #")[0] for n in ("DSpark", "DFlash", "our head")}
    assert abs(rate["our head"] - rate["DFlash"]) < (rate["DSpark"] - rate["DFlash"]) / 5


@claim(6, "Even this small board shows the head's gain")
def _(shown):
    accepted = shown.table("cell-26")["accepted length"]
    assert accepted["DSpark"] > 1.03 * accepted["DFlash"]


@claim(6, "ours adds about a tenth in every domain")
def _(shown):
    table = lengths(0.7)
    assert table.dspark.idxmin() == "chat"
    assert (table.dspark / table.dflash).values == approx(1.1, abs=0.03)


@claim(6, "It falls short of DFlash")
def _(shown):
    assert shown.said("cell-38", "without its head #") < shown.said("cell-38", "DFlash #")


@claim(7, "It is about level with DSpark in the smallest run, and its lead then grows")
def _(shown):
    curves = shown.chart("c22")[["DSpark", "Eagle3"]]
    lead = curves.Eagle3 / curves.DSpark - 1
    assert abs(lead.iloc[0]) < 0.04 and lead.is_monotonic_increasing
    assert (curves.diff()[1:] > 0.2).all(axis=None)


@claim(7, "code and math are easier than chat, and DSpark beats DFlash on average")
def _(shown):
    for table in map(lengths, (0, 0.7, 1)):
        assert (table.drop(columns="ngram").idxmin() == "chat").all()
        assert table.dspark["mean"] > table.dflash["mean"]


@claim(7, "leads at every temperature")
def _(shown):
    assert {lengths(t).loc["mean"].idxmax() for t in (0, 0.7, 1)} == {"eagle3"}


@claim(7, "DFlash starts well and sinks, as its slots collide. Eagle3 climbs")
def _(shown):
    rates = positions().groupby("position").mean()
    change = rates.loc[2:4].mean() - rates.loc[1]
    assert change.dflash < -0.03 and change.eagle3 > 0.03


@claim(7, "stays above it in math and code")
def _(shown):
    later = positions().query("domain in ['math', 'code'] and position > 1")
    assert (later.dspark > later.dflash).all()


@claim(7, "Eagle3 starts at least level")
def _(shown):
    first = positions().xs(1, level="position").mean()
    assert first.eagle3 > max(first.dspark, first.dflash) - 0.01


@claim(7, "On copies, Eagle3 stays good to the end of the block")
def _(shown):
    copies, rest = (shown.chart("copy2", kind) for kind in ("copies", "the rest"))
    fall = copies.loc["1"] - copies.loc["7"]
    assert 2 * fall.Eagle3 < min(fall.DSpark, fall.DFlash)
    assert (rest.Eagle3 - rest.DSpark).mean() < (copies.Eagle3 - copies.DSpark).mean()


@claim(7, "they carry about twice their share of the lead")
def _(shown):
    dspark, with_copies, _, eagle = shown.table("copy4", keys=2)["accepted length"]
    share = shown.said("copy2", "Copies are #%")[0] / 100
    assert (with_copies - dspark) / (eagle - dspark) == approx(2 * share, rel=0.25)


@claim(7, "Depth helps a little, and the head helps more")
def _(shown):
    depth = shown.chart("c31")
    assert (depth.diff()[1:] > 0).all(axis=None)
    assert depth.Markov["1"] > depth["no head"]["5"]


@claim(7, "The head is worth about a tenth under every loss")
def _(shown):
    assert shown.table("c33")["the head's gain"].values == approx(10, abs=2.5)


@claim(7, "the loss alone supplies over a third of it")
def _(shown):
    head, loss, both = shown.said("c34", ": #%")
    assert both / 3 < loss < head and both == approx(16, abs=2)


@claim(7, "It beats the paper's loss with the head and without")
def _(shown):
    table = shown.table("c33")[["no head", "Markov"]]
    seeds = shown.said("c29", "lengths #, #, #")
    assert (table.iloc[2] - table.iloc[1] > 5 * (max(seeds) - min(seeds))).all()


@claim(7, "it grows little beyond seven")
def _(shown):
    gain = shown.table("c37")["Markov: gain"]
    assert gain["15"] - gain["7"] < (gain["7"] - gain["3"]) / 3


@claim(7, "adds nothing after such brief tuning, and it is dearer")
def _(shown):
    markov, rnn, markov_time, rnn_time = shown.table("c37").values.T
    assert (rnn < markov + 0.5).all() and (rnn_time > markov_time).all()


@claim(7, "its lead in speed is far smaller than its lead in accepted length")
def _(shown):
    board = shown.table("c39")
    lead = board.loc["Eagle3"] / board.loc["DSpark"] - 1
    assert board["round (ms)"].idxmax() == "Eagle3"
    assert lead["speed-up"] < 0.6 * lead["accepted length"]


@claim(8, "and thrown most of them away")
def _(shown):
    assert shown.said("cell-3", "#% of the guesses were wasted")[0] > 50


@claim(8, "The waste collapses long before the accepted guesses do")
def _(shown):
    assert shown.said("halving", "loses #%")[0] < 15


@claim(8, "it collapses first in chat, where there was most of it")
def _(shown):
    whole, cut = (shown.chart("cell-17", frame).wasted for frame in ("0.0", "0.3"))
    assert whole.idxmax() == (whole - cut).idxmax() == "chat"


@claim(8, "already close to calibrated, and STS does not improve it")
def _(shown):
    mean = shown.table("cell-31").loc["mean"]
    assert mean["ECE before (%)"] < min(mean["noise (%)"] + 1, mean["ECE after (%)"])


@claim(8, "far from those that we fitted above, and they make the ECE slightly worse")
def _(shown):
    late = shown.table("cell-31").loc[["5", "6", "7"]]
    ratios = late["T"] / shown.said("cell-28", "#")[4:]
    assert not ratios.between(1 / 1.5, 1.5).any()
    assert (late["ECE after (%)"] - late["ECE before (%)"]).between(0, 1).all()


@claim(8, "Our first two slots are furthest above the noise")
def _(shown):
    table = shown.table("cell-31")
    assert set((table["ECE after (%)"] - table["noise (%)"]).nlargest(2).index) == {"1", "2"}


@claim(8, "The clear gain is in the AUC at 0.7")
def _(shown):
    auc = shown.table("default-fit", keys=2).AUC
    assert auc["0.7", "ours"] > auc["0.7", "STS"] + 0.02
    assert auc["greedy", "ours"] == approx(auc["greedy", "STS"], abs=0.02)


@claim(8, "The optimist buys guesses that do not pay")
def _(shown):
    table = shown.table("cell-33")
    excess = table.loc["overconfident"] - table.loc["calibrated"]
    assert excess.AUC == 0 and excess["guesses verified"] > 0 > excess["tokens/s"]


@claim(8, "Here cutting wins even for one request")
def _(shown):
    ratio = shown.table("cell-35").iloc[-1] / shown.table("cell-35").loc["DSpark"]
    assert ratio["accepted length"] <= 1 < ratio["speed-up"]


@claim(8, "Their curves lie *below* the diagonal on both sides of a half")
def _(shown):
    curve = shown.chart("cell-29", "1").filter(like="before").squeeze().dropna()
    gap = curve - curve.index.astype(float)
    assert (gap.groupby(curve.index.astype(float) < 0.5).mean() < 0).all()


@claim(8, "Tripling is exactly what a temperature undoes. A shift is not")
def _(shown):
    tripled, shifted = shown.said("cell-44", "#% after")
    assert tripled < 4 and shifted > 2 * tripled


@claim(9, "the same choice is much dearer")
def _(shown):
    curves = shown.chart("cell-4")
    alone, busy = (curves[f"R = {r}"].max() / curves[f"R = {r}"].min() for r in (1, 32))
    assert alone < 2 and busy > 1.5 * alone


@claim(9, "Notice that the lengths stay spread out")
def _(shown):
    alone, busy = (shown.chart("cell-20", requests).squeeze() for requests in ("1", "32"))
    assert busy["0"] > alone["0"] and busy["3":].sum() > 0.05


@claim(9, "that recovers much of the gain. The confidence head adds the rest")
def _(shown):
    whole, load, drafts = shown.said("cell-34", ": # tokens/s")
    assert (whole + drafts) / 2 < load < drafts


@claim(10, "watch it open and close")
def _(shown):
    chances = [shown.chart("cell-11", sps).iloc[:, 0] for sps in ("0.35", "0.45", "0.6")]
    assert [chance["global search"] for chance in chances] == [0.7, 0.85, 0.7]


@claim(10, "One round of delay is enough")
def _(shown):
    at_once, *lagging = shown.said("cell-18", "total variation #")
    assert at_once > 0.1 and max(lagging) < 1e-12


@claim(10, "with blocks of two it never reaches its fault")
def _(shown):
    assert list(shown.table("cell-20").loc["LateMean"] > 0) == [False] * 3 + [True] * 2


@claim(10, "still enough to catch a leak the size of this chapter's")
def _(shown):
    assert shown.said("cell-28", "total variation of #")[0] < 0.15
    assert shown.said("cell-28", "with # guesses")[0] > 0.5


@claim(11, "With padding, a scheduler pays extra for making the lengths differ")
def _(shown):
    ratio = shown.table("ragged-pass", keys=2).ratio
    assert ratio["padded", "ragged"] > 1.1 and ratio["kernel", "ragged"] == approx(1, abs=0.05)


@claim(11, "Algorithm 1 wins part of that back by verifying less, and early exit most of the rest")
def _(shown):
    full = shown.table("live-load", keys=2).loc["32"]["tokens/s"]
    assert full["whole block"] < full["Algorithm 1"] < full["default"]
    assert full["default"] == approx(full["plain"], rel=0.05)


@claim(11, "expect errors of up to a fifth")
def _(shown):
    assert shown.table("simulator-check").values == approx(1, abs=0.2)


@claim(11, "The default follows the best of the other lines")
def _(shown):
    gains = shown.chart("gain-by-load")
    assert (gains.default > 0.93 * gains.max(axis=1)).all()
    assert gains["whole block"].iloc[0] > 1.1 and gains["whole block"].iloc[-1] < 0.7


@claim(11, "It shrinks its budget by itself")
def _(shown):
    budget = shown.chart("budget-by-load").default
    assert budget.iloc[0] > 2 * budget.iloc[-1] and budget.diff().max() < 0.1


@claim(11, "the ceiling over the best fixed length is under a tenth, at any load")
def _(shown):
    assert shown.table("ceiling-table")["a scheduler's gain over that (%)"].max() < 10


@claim(11, "it goes on winning even on a full server, unlike on our CPU")
def _(shown):
    column = "a scheduler's gain over that (%)"
    gains = shown.table("roofline-ceiling", keys=2)[column].groupby("GPU")
    assert (gains.first() == 0).all()
    assert (gains.last() > shown.table("ceiling-table")[column].iloc[-1] + 3).all()


@claim(11, "Both schedulers accept less than the whole block, in shorter rounds")
def _(shown):
    board = shown.table("cell-33")[["accepted length", "round (ms)"]]
    assert (board.iloc[-2:] < board.loc["DSpark"]).all(axis=None)


@claim(11, "the two policies converge, and the excess shows up as waiting")
def _(shown):
    idle_plain, idle, *_, full_plain, full = shown.said("cell-43", ": # tokens/s per user")
    waits = shown.said("cell-43", "after # s")
    assert idle > 1.2 * idle_plain and full == approx(full_plain, rel=0.1)
    assert waits[-1] > 2 * waits[1]


@claim(12, "It wins at every load, and by most on a full server")
def _(shown):
    gain = shown.table("c6")["against Algorithm 1"]
    assert gain.min() > 1 and gain.idxmax() == gain.index[-1]


@claim(12, "There it drafts nothing, and runs within a few percent of plain decoding")
def _(shown):
    full = shown.table("c6").loc["16":]
    assert (full["slots drafted"] == 0).all()
    assert full["against plain"].values == approx(1, abs=0.04)


@claim(12, "The online table predicts far better, and that buys very little")
def _(shown):
    frozen_error, online_error, frozen, online = shown.table("c17").mean()
    assert online_error < frozen_error / 3 and online == approx(frozen, rel=0.05)


@claim(12, "With eight requests or more the lag costs no more than a few percent")
def _(shown):
    simulated = shown.table("c21", keys=2).dropna()
    assert shown.table("c19").loc["8"].min() >= 0.96
    assert (simulated["lag 4"] >= 0.96 * simulated["lag 0"]).all()


@claim(12, "has no others to average with, and loses most")
def _(shown):
    assert (shown.table("c19").idxmin() == "1").all()


@claim(12, "DSpark's whole blocks barely pay, and the scheduler supplies most of the gain")
def _(shown):
    speed = shown.chart("c23")["speed-up"]
    scheduled = speed.filter(regex=r"DFlash|Eagle3|ch\. 1[13]")
    assert 0 < speed["DSpark, whole block (ch. 6)"] - 1 < (scheduled.min() - 1) / 3
    assert len(scheduled) == 4 and scheduled.max() < 1.06 * scheduled.min()


@claim(12, "It does about as well as a lag of two")
def _(shown):
    assert shown.said("c32", "# with the prior") == approx(
        shown.said("c32", "# with a lag"), abs=0.02
    )


@claim(13, "With a short match or none, DSpark is far better than copying")
def _(shown):
    bars = shown.chart("c12")
    dspark, copying = bars.pop("DSpark").values, bars.squeeze().values
    assert (dspark[:2] > copying[:2] + 0.15).all() and copying[-1] > dspark[-1]


@claim(13, "The head helps the parallel drafters more than it helps Eagle3")
def _(shown):
    table = shown.table("c28")
    assert table.iloc[:, 2].idxmin() == table["with lookup"].idxmax() == "Eagle3"


@claim(13, "what separates them is only the cost of starting operations")
def _(shown):
    ours, compiled = shown.table("c30").values[-2:]
    assert ours[0] == approx(compiled[0], abs=0.02) and ours[2] < compiled[2]


@claim(13, "the head gains more here than in step 6, and in its compiled form it beats DSpark")
def _(shown):
    board, before = shown.table("c30"), shown.table("c28").loc["DSpark"]
    ratio = board.loc["DSpark + compiled lookup"] / board.loc["DSpark"]
    assert ratio["accepted length"] > before["with lookup"] / before.alone
    assert ratio["speed-up"] > 1.03


@claim(13, "the table does worse than the network")
def _(shown):
    accepted = shown.table("c39")["accepted length"]
    assert accepted["by length"] < accepted["the network"]


@pytest.mark.parametrize("chapter, words, check", CLAIMS, ids=[f"{c}: {w}" for c, w, _ in CLAIMS])
def test_the_outputs_bear_out_the_prose(chapter, words, check):
    assert words in page(chapter).prose, "The sentence has changed: change its check too."
    check(page(chapter))
