"""Diagrams of the mechanisms, in the order of the book."""

from IPython.display import HTML

from dspark_mini.viz.canvas import Canvas
from dspark_mini.viz.style import BLUE, GREEN, ORANGE, RED


def passes() -> HTML:
    """Writing four tokens against reading four."""
    canvas, words, xs = Canvas(345), ["The", "sky", "is", "very", "blue"], [55, 145, 235, 325]
    canvas.label(190, 10, "Writing: four passes, one after another")
    canvas.label(190, 196, "Reading: one pass")
    for top, outputs in [(40, words[1:]), (226, ["p₁", "p₂", "p₃", "p₄"])]:
        canvas.row(xs, top, words[:4], "plain")
        canvas.down(xs, top + 14, top + 30)
        canvas.down(xs, top + 74, top + 90)
        canvas.row(xs, top + 104, outputs, "plain")
    for x in xs:
        canvas.box(x, 92, "all\nweights", "anchor", 60)
    for x in xs[:-1]:
        canvas.arrow((x + 26, 144), (x + 45, 144), (x + 45, 40), (x + 64, 40), colour=ORANGE)
    canvas.box(190, 278, "all weights,\nfetched once", "anchor", 330)
    return canvas.show("To write, each pass waits for the last. Known tokens can share one pass.")


def decode_round() -> HTML:
    """Which target output judges which guess."""
    canvas, xs = Canvas(320), [100, 162, 224, 286, 348]
    for y, text in [(36, "1. draft"), (92, "2. verify"), (208, "3. accept"), (264, "4. commit")]:
        canvas.label(2, y, text, align="start")
    canvas.row(xs, 36, ["x₀", "x₁", "x₂", "x₃", "x₄"], ["anchor"] + ["drafted"] * 4)
    canvas.label(100, 10, "anchor")
    canvas.down(xs, 50, 78)
    canvas.box(224, 92, "target: one pass", "anchor", 300)
    canvas.down(xs, 106, 130)
    canvas.row(xs, 144, ["p₁", "p₂", "p₃", "p₄", "p₅"], "plain")
    for x in xs[:3]:
        canvas.arrow((x + 8, 158), (x + 54, 194))
    verdicts = ["accepted", "accepted", "rejected", "unverified"]
    canvas.row(xs[1:], 208, ["x₁ ✓", "x₂ ✓", "x₃ ✗", "x₄"], verdicts)
    canvas.down(xs[1:4], 222, 250)
    canvas.row(xs[1:], 264, ["x₁", "x₂", "new"], ["accepted", "accepted", "corrected"])
    canvas.label(286, 300, "from max(p₃ − q₃, 0);\nit is the next anchor", ORANGE)
    return canvas.show("One round. The output at each token judges the guess that follows it.")


def collision() -> HTML:
    """Two good replies, and the two bad ones that independent slots also allow."""
    canvas = Canvas(245)
    for top, kind, title in [
        (10, "plain", "The target: one token, then the next"),
        (130, "drafted", "Two slots, at once"),
    ]:
        canvas.label(190, top, title)
        for y, first, second in [(top + 30, "of", "course"), (top + 85, "no", "problem")]:
            canvas.box(60, y, first, kind)
            canvas.box(310, y, second, kind, 76)
            canvas.arrow((86, y), (272, y), colour=GREEN)
    canvas.arrow((86, 166), (272, 209), colour=RED)
    canvas.arrow((86, 209), (272, 166), colour=RED)
    canvas.label(250, 187, "✗ collisions", RED, "start")
    return canvas.show(
        "A slot that cannot see its neighbour's choice may continue the other reply."
    )


def backbone() -> HTML:
    """Features, KV injection and the block."""
    canvas, xs = Canvas(480), [150, 216, 282, 348]
    canvas.label(190, 10, "Target, already run on positions 0 … n−1")
    for x, text in [(56, "early layer"), (190, "middle layer"), (324, "late layer")]:
        canvas.box(x, 42, text, "plain", 104)
        canvas.arrow((x, 56), (x, 74), (56, 74), (56, 94), colour=GREEN)
    for x in (108, 242):
        canvas.arrow((x, 42), (x + 30, 42))
    canvas.box(56, 116, "concatenate,\nfc, norm", "accepted", 104)
    canvas.label(116, 116, "context C: one row per token", GREEN, "start")
    canvas.label(249, 164, "Drafter, at positions n … n+3")
    canvas.row(xs, 196, ["anchor", "mask", "mask", "mask"], ["anchor"] + ["unverified"] * 3)
    canvas.down(xs, 210, 230)
    for y in (252, 320):
        canvas.box(249, y, "layer: every slot attends to\nC and to the whole block", "drafted", 252)
        canvas.down(xs, y + 22, y + 46)
        canvas.arrow((56, 138), (56, y), (123, y), colour=GREEN)
        canvas.label(88, y - 20, "keys,\nvalues", GREEN)
    canvas.box(249, 380, "the target's output matrix, frozen", "plain", 252)
    canvas.down(xs, 394, 420)
    canvas.row(xs, 434, ["x₁", "x₂", "x₃", "x₄"], "drafted")
    canvas.label(249, 466, "guesses for positions n+1 … n+4", BLUE)
    return canvas.show("DFlash with a block of four. The same context feeds every drafter layer.")


def training_pipeline() -> HTML:
    """From prompts to a gradient."""
    canvas = Canvas(245)
    canvas.box(38, 26, "prompts", "plain", 70)
    canvas.box(160, 26, "target writes\nresponses", "anchor", 100)
    canvas.box(300, 26, "target reads\nthem once", "anchor", 100)
    canvas.arrow((73, 26), (110, 26))
    canvas.arrow((210, 26), (250, 26))
    for x, cached, step, kind, side in [
        (80, "features F", "drafter: q", "drafted", 148),
        (300, "states Z", "head: p", "plain", 232),
    ]:
        canvas.arrow((300, 48), (300, 70), (x, 70), (x, 96))
        canvas.box(x, 110, cached, "accepted", 92)
        canvas.down([x], 124, 156)
        canvas.box(x, 170, step, kind, 92)
        canvas.arrow((x, 184), (x, 224), (side, 224))
    canvas.label(190, 110, "cached on disk", GREEN)
    canvas.box(190, 224, "losses", "corrected", 84)
    return canvas.show("The target's layers run while the data is made, and never during training.")


def sequential_head() -> HTML:
    """The parallel backbone, then the cheap left-to-right correction."""
    canvas, xs = Canvas(220), [126, 238, 350]
    canvas.box(238, 18, "backbone: heavy, one pass for all slots", "drafted", 276)
    canvas.down(xs, 32, 58)
    canvas.row(xs, 72, ["U₁", "U₂", "U₃"], "plain")
    canvas.down(xs, 86, 114)
    canvas.down(xs, 142, 186)
    for k, (before, x) in enumerate(zip([18, *xs], xs, strict=False)):
        canvas.box(x, 128, "+", "plain", 32)
        canvas.box(x, 200, "x" + "₁₂₃"[k], "drafted", 32)
        canvas.arrow((before + 16, 200), (x - 60, 200), (x - 60, 142), colour=ORANGE)
        canvas.box(x - 60, 128, "head", "corrected", 44)
        canvas.arrow((x - 38, 128), (x - 16, 128), colour=ORANGE)
        canvas.label(x - 4, 162, "sample", align="end")
    canvas.box(18, 200, "x₀", "anchor", 32)
    return canvas.show("Only the orange path is sequential: a table lookup and one thin product.")


def eagle() -> HTML:
    """Eagle3's chain of passes."""
    canvas, xs = Canvas(185), [106, 224, 342]
    canvas.box(24, 92, "real\nstate", width=44)
    canvas.arrow((46, 92), (70, 92))
    canvas.row(xs, 166, ["x₀", "x₁", "x₂"], ["anchor", "drafted", "drafted"])
    canvas.down(xs, 152, 114)
    canvas.down(xs, 70, 32)
    canvas.row(xs, 18, ["x₁", "x₂", "x₃"], "drafted")
    for k, x in enumerate(xs):
        canvas.box(x, 92, f"the layer,\npass {k + 1}", width=72)
    for x in xs[:2]:
        canvas.arrow((x + 36, 92), (x + 82, 92))
        canvas.label(x + 59, 72, "own\nstate")
    return canvas.show(
        "Each pass reads the last pass's state, and the token that was drawn from it."
    )


def confidence() -> HTML:
    """What each confidence may see, and how they multiply."""
    canvas, xs = Canvas(225), [110, 226, 342]
    canvas.row([28, *xs], 18, ["x₀", "x₁", "x₂", "x₃"], ["anchor"] + ["drafted"] * 3)
    for k, (before, x) in enumerate(zip([28, *xs], xs, strict=False)):
        sub = "₁₂₃"[k]
        canvas.arrow((before, 32), (before, 48), (x - 20, 48), (x - 20, 112), colour=ORANGE)
        canvas.box(x + 16, 76, f"h{sub}", "plain", 36)
        canvas.down([x + 16], 90, 112)
        canvas.box(x, 126, f"c{sub} = {[0.9, 0.5, 0.8][k]}", "corrected", 72)
        canvas.down([x], 140, 170)
        canvas.box(x, 184, f"a{sub} = {[0.9, 0.45, 0.36][k]}", "accepted", 72)
    for x in xs[:2]:
        canvas.arrow((x + 36, 184), (x + 80, 184), colour=GREEN)
        canvas.label(x + 58, 210, "multiply", GREEN)
    return canvas.show(
        "A slot's confidence comes from its state and the guess before it, never its own."
    )


def shared_budget() -> HTML:
    """Three requests that compete for one pass."""
    canvas, xs = Canvas(200), [162, 224, 286, 348]
    survival = [[0.9, 0.8, 0.7, 0.2], [0.6, 0.3, 0.1, 0.1], [0.2, 0.1, 0.0, 0.0]]
    canvas.label(255, 10, "chance that each guess is kept")
    for row, values in enumerate(survival):
        y = 40 + 38 * row
        canvas.label(2, y, f"request {row + 1}", align="start")
        canvas.box(100, y, "anchor", "anchor")
        kinds = ["drafted" if a > 0.5 else "unverified" for a in values]
        canvas.row(xs, y, [f"{a:.1f}" for a in values], kinds)
    canvas.down([224], 136, 166)
    canvas.box(190, 182, "one target pass: 3 anchors and the top 4 guesses", "anchor", 368)
    return canvas.show("The requests share one pass, so they should compete for its places.")


def leak() -> HTML:
    """The path by which a guess can decide its own fate."""
    canvas = Canvas(215)
    canvas.box(80, 18, "guess x₁", "drafted", 110)
    canvas.arrow((80, 32), (80, 60), colour=RED)
    for x, text, colour in [(80, "confidence c₂", RED), (300, "confidence c₁", GREEN)]:
        canvas.box(x, 74, text, "corrected", 110)
        canvas.arrow((x, 88), (x, 136), (135 if x < 190 else 245, 136), colour=colour)
    canvas.label(72, 112, "the leak", RED, "end")
    canvas.label(300, 36, "safe: known before\nx₁ is drawn", GREEN)
    canvas.box(190, 136, "scheduler", "plain", 110)
    canvas.down([190], 150, 182)
    canvas.box(190, 196, "is x₁ verified?", "rejected", 130)
    return canvas.show("If the left path is open, some values of x₁ get more chances than others.")


def flat_batch() -> HTML:
    """Padding against a flat list."""
    canvas, lengths = Canvas(225), {"A": 4, "B": 1, "C": 2}
    canvas.label(2, 10, "padded: 12 tokens", align="start")
    canvas.label(2, 150, "flat: 7 tokens", align="start")
    xs, flat = range(28, 380, 54), []
    for row, (name, length) in enumerate(lengths.items()):
        tokens = [
            (f"{name}, {10 * row + 5 + i}", "drafted" if i else "anchor") for i in range(length)
        ]
        canvas.row(
            xs, 38 + 34 * row, *zip(*tokens, *[("pad", "unverified")] * (4 - length), strict=True)
        )
        flat += tokens
    canvas.row(xs, 178, *zip(*flat, strict=True))
    canvas.label(190, 210, "each token carries its (request, position)")
    return canvas.show("With padding, cutting one request's draft would save nothing.")


def lag() -> HTML:
    """Where the asynchronous scheduler gets its budget and its ranking."""
    canvas, xs = Canvas(155), [60, 185, 310]
    for x, name in zip(xs, ["round t − 2", "round t − 1", "round t"], strict=True):
        canvas.label(x, 12, name)
        canvas.box(x, 46, "confidences", "corrected", 100)
    canvas.box(310, 134, "verify the best K", "anchor", 130)
    canvas.arrow((60, 60), (60, 134), (245, 134), colour=BLUE)
    canvas.label(70, 90, "how many: the best K", BLUE, "start")
    canvas.arrow((310, 60), (310, 120), colour=GREEN)
    canvas.label(320, 90, "which", GREEN, "start")
    return canvas.show("The budget is fixed before the guesses that it will be spent on exist.")
