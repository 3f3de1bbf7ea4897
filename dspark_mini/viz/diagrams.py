"""Diagrams of the mechanisms, in the order of the book."""

from IPython.display import HTML

from dspark_mini.viz.canvas import Canvas
from dspark_mini.viz.style import BLUE, GREEN, ORANGE, RED


def passes() -> HTML:
    """Writing four tokens against reading four."""
    canvas, words = Canvas(200), ["The", "sky", "is", "very", "blue"]
    writing, reading = [45, 125, 205, 285], [400, 466, 532, 598]
    canvas.label(165, 12, "Writing: four passes, one after another")
    canvas.label(499, 12, "Reading: one pass")
    for xs in (writing, reading):
        canvas.row(xs, 48, words[:4], "plain")
        canvas.down(xs, 62, 86)
        canvas.down(xs, 130, 154)
    for x in writing:
        canvas.box(x, 108, "all\nweights", "anchor")
    for x in writing[:-1]:
        canvas.arrow((x + 30, 168), (x + 39, 168), (x + 39, 48), (x + 50, 48), colour=ORANGE)
    canvas.row(writing, 168, words[1:], "plain")
    canvas.box(499, 108, "all weights,\nfetched once", "anchor", 258)
    canvas.row(reading, 168, ["p₁", "p₂", "p₃", "p₄"], "plain")
    return canvas.show("To write, each pass waits for the last. Known tokens can share one pass.")


def decode_round() -> HTML:
    """Which target output judges which guess."""
    canvas, xs = Canvas(290), [190, 270, 350, 430, 510]
    for y, text in [(24, "1. draft"), (84, "2. verify"), (204, "3. accept"), (264, "4. commit")]:
        canvas.label(4, y, text, align="start")
    canvas.row(xs, 24, ["x₀", "x₁", "x₂", "x₃", "x₄"], ["anchor"] + ["drafted"] * 4)
    canvas.label(128, 24, "anchor")
    canvas.down(xs, 38, 70)
    canvas.box(350, 84, "target: one pass", "anchor", 380)
    canvas.down(xs, 98, 122)
    canvas.row(xs, 136, ["p₁", "p₂", "p₃", "p₄", "p₅"], "plain")
    for x in xs[:3]:
        canvas.arrow((x + 10, 150), (x + 70, 190))
    verdicts = ["accepted", "accepted", "rejected", "unverified"]
    canvas.row(xs[1:], 204, ["x₁ ✓", "x₂ ✓", "x₃ ✗", "x₄"], verdicts)
    canvas.down(xs[1:4], 218, 250)
    canvas.row(xs[1:], 264, ["x₁", "x₂", "new"], ["accepted", "accepted", "corrected"])
    canvas.label(468, 264, "from max(p₃ − q₃, 0);\nit is the next anchor", ORANGE, "start")
    return canvas.show("One round. The output at each token judges the guess that follows it.")


def collision() -> HTML:
    """Two good replies, and the two bad ones that independent slots also allow."""
    canvas = Canvas(170)
    for left, title in [(20, "The target: one token, then the next"), (350, "Two slots, at once")]:
        canvas.label(left + 130, 12, title)
        for y, first, second in [(56, "of", "course"), (136, "no", "problem")]:
            canvas.box(left + 40, y, first, "drafted" if left > 20 else "plain")
            canvas.box(left + 215, y, second, "drafted" if left > 20 else "plain", 76)
            canvas.arrow((left + 70, y), (left + 177, y), colour=GREEN)
    canvas.arrow((420, 64), (527, 128), colour=RED)
    canvas.arrow((420, 128), (527, 64), colour=RED)
    canvas.label(522, 96, "✗ collisions", RED, "start")
    return canvas.show(
        "A slot that cannot see its neighbour's choice may continue the other reply."
    )


def backbone() -> HTML:
    """Features, KV injection and the block."""
    canvas, xs = Canvas(340), [395, 463, 531, 599]
    canvas.label(135, 12, "Target, already run on positions 0 … n−1")
    for y, text in [(48, "early layer"), (104, "middle layer"), (160, "late layer")]:
        canvas.box(65, y, text, "plain", 110)
        canvas.arrow((120, y), (150, y), (150, 104), (176, 104), colour=GREEN)
    canvas.down([65], 62, 90)
    canvas.down([65], 118, 146)
    canvas.box(228, 104, "concatenate,\nfc, norm", "accepted", 104)
    canvas.label(220, 176, "context C:\none row per token", GREEN)
    canvas.label(497, 12, "Drafter, at positions n … n+3")
    canvas.row(xs, 48, ["anchor", "mask", "mask", "mask"], ["anchor"] + ["unverified"] * 3)
    canvas.down(xs, 62, 82)
    for y in (104, 176):
        canvas.box(497, y, "layer: every slot attends to\nC and to the whole block", "drafted", 264)
        canvas.down(xs, y + 22, y + 50)
    canvas.arrow((280, 104), (365, 104), colour=GREEN)
    canvas.arrow((300, 104), (300, 176), (365, 176), colour=GREEN)
    canvas.label(324, 84, "keys,\nvalues", GREEN)
    canvas.box(497, 240, "the target's output matrix, frozen", "plain", 264)
    canvas.down(xs, 254, 282)
    canvas.row(xs, 296, ["x₁", "x₂", "x₃", "x₄"], "drafted")
    canvas.label(497, 326, "guesses for positions n+1 … n+4", BLUE)
    return canvas.show("DFlash with a block of four. The same context feeds every drafter layer.")


def training_pipeline() -> HTML:
    """From prompts to a gradient."""
    canvas = Canvas(170)
    for x, text, kind in [
        (50, "prompts", "plain"),
        (185, "target writes\nresponses", "anchor"),
        (330, "target reads\nthem once", "anchor"),
    ]:
        canvas.box(x, 85, text, kind, 96 if x > 50 else 76)
    canvas.arrow((88, 85), (137, 85))
    canvas.arrow((233, 85), (282, 85))
    for y, cached, step, kind in [
        (30, "features F", "drafter: q", "drafted"),
        (140, "states Z", "head: p", "plain"),
    ]:
        canvas.arrow((330, 85 + (22 if y > 85 else -22)), (330, y), (392, y))
        canvas.box(434, y, cached, "accepted", 84)
        canvas.arrow((476, y), (526, y))
        canvas.box(572, y, step, kind, 92)
    canvas.label(434, 85, "cached\non disk", GREEN)
    canvas.down([572], 44, 71)
    canvas.down([572], 126, 99)
    canvas.box(572, 85, "losses", "corrected", 92)
    return canvas.show("The target's layers run while the data is made, and never during training.")


def sequential_head() -> HTML:
    """The parallel backbone, then the cheap left-to-right correction."""
    canvas, xs = Canvas(230), [190, 370, 550]
    canvas.box(370, 22, "backbone: heavy, one pass for all slots", "drafted", 440)
    canvas.down(xs, 36, 62)
    canvas.row(xs, 76, ["U₁", "U₂", "U₃"], "plain")
    canvas.down(xs, 90, 118)
    canvas.row(xs, 132, ["+"] * 3, "plain")
    canvas.down(xs, 146, 186)
    canvas.row([36, *xs], 200, ["x₀", "x₁", "x₂", "x₃"], ["anchor"] + ["drafted"] * 3)
    for start, x in zip([36, *xs], xs, strict=False):
        canvas.arrow((start + 30, 200), (x - 88, 200), (x - 88, 146), colour=ORANGE)
        canvas.box(x - 88, 132, "head", "corrected", 56)
        canvas.arrow((x - 60, 132), (x - 30, 132), colour=ORANGE)
        canvas.label(x + 8, 166, "sample", align="start")
    return canvas.show("Only the orange path is sequential: a table lookup and one thin product.")


def eagle() -> HTML:
    """Eagle3's chain of passes."""
    c, xs = Canvas(215), [150, 320, 490]
    c.box(35, 112, "real\nstate", width=56)
    c.arrow((63, 112), (100, 112))
    for k, x in enumerate(xs):
        c.box(x, 185, "x" + "₀₁₂"[k], "drafted" if k else "anchor")
        c.arrow((x, 171), (x, 136))
        c.box(x, 112, f"the layer,\npass {k + 1}", width=96)
        c.arrow((x, 90), (x, 51))
        c.box(x, 35, "x" + "₁₂₃"[k], "drafted")
        c.arrow((x + 48, 112), (x + 120, 112))
        c.label(x + 84, 92, "its own\nstate")
    return c.show("Each pass reads the last pass's state, and the token that was drawn from it.")


def confidence() -> HTML:
    """What each confidence may see, and how they multiply."""
    canvas, xs = Canvas(215), [190, 370, 550]
    canvas.row([36, *xs], 22, ["x₀", "x₁", "x₂", "x₃"], ["anchor"] + ["drafted"] * 3)
    for k, (before, x) in enumerate(zip([36, *xs], xs, strict=False)):
        sub = "₁₂₃"[k]
        canvas.arrow((before, 36), (before, 56), (x - 30, 56), (x - 30, 96), colour=ORANGE)
        canvas.box(x - 104, 110, f"h{sub}", "plain", 40)
        canvas.arrow((x - 84, 110), (x - 50, 110))
        canvas.box(x, 110, f"c{sub} = {[0.9, 0.5, 0.8][k]}", "corrected", 100)
        canvas.down([x], 124, 166)
        canvas.box(x, 180, f"a{sub} = {[0.9, 0.45, 0.36][k]}", "accepted", 100)
    for x in xs[:2]:
        canvas.arrow((x + 50, 180), (x + 130, 180), colour=GREEN)
        canvas.label(x + 90, 168, "multiply", GREEN)
    return canvas.show(
        "A slot's confidence comes from its state and the guess before it, never its own."
    )


def shared_budget() -> HTML:
    """Three requests that compete for one pass."""
    canvas, xs = Canvas(190), [190, 260, 330, 400]
    survival = [[0.9, 0.8, 0.7, 0.2], [0.6, 0.3, 0.1, 0.1], [0.2, 0.1, 0.0, 0.0]]
    canvas.label(295, 12, "chance that each guess is kept")
    for row, values in enumerate(survival):
        y = 50 + 50 * row
        canvas.label(4, y, f"request {row + 1}", align="start")
        canvas.box(120, y, "anchor", "anchor")
        kinds = ["drafted" if a > 0.5 else "unverified" for a in values]
        canvas.row(xs, y, [f"{a:.1f}" for a in values], kinds)
        canvas.arrow((440, y), (508, 85 + 15 * row))
    canvas.box(572, 100, "one target pass:\n3 anchors and\nthe top 4 guesses", "anchor", 128)
    return canvas.show("The requests share one pass, so they should compete for its places.")


def leak() -> HTML:
    """The path by which a guess can decide its own fate."""
    canvas = Canvas(150)
    steps = [("guess x₁", "drafted"), ("confidence c₂", "corrected"), ("scheduler", "plain")]
    for x, (text, kind) in zip([70, 230, 390], steps, strict=True):
        canvas.box(x, 50, text, kind, 110)
        canvas.arrow((x + 55, 50), (x + 105, 50), colour=RED)
    canvas.box(560, 50, "is x₁ verified?", "rejected", 130)
    canvas.box(230, 120, "confidence c₁", "corrected", 110)
    canvas.arrow((285, 120), (390, 120), (390, 64), colour=GREEN)
    canvas.label(405, 108, "safe: known before x₁ is drawn", GREEN, "start")
    canvas.label(310, 14, "the leak", RED)
    return canvas.show("If the top path is open, some values of x₁ get more chances than others.")


def flat_batch() -> HTML:
    """Padding against a flat list."""
    canvas, lengths = Canvas(230), {"A": 4, "B": 1, "C": 2}
    canvas.label(4, 52, "padded:\n12 tokens", align="start")
    canvas.label(4, 180, "flat:\n7 tokens", align="start")
    xs, flat = range(130, 640, 68), []
    for row, (name, length) in enumerate(lengths.items()):
        tokens = [
            (f"{name}, {10 * row + 5 + i}", "drafted" if i else "anchor") for i in range(length)
        ]
        canvas.row(
            xs, 18 + 36 * row, *zip(*tokens, *[("pad", "unverified")] * (4 - length), strict=True)
        )
        flat += tokens
    canvas.row(xs, 180, *zip(*flat, strict=True))
    canvas.label(334, 214, "each token carries its (request, position)")
    return canvas.show("With padding, cutting one request's draft would save nothing.")


def lag() -> HTML:
    """Where the asynchronous scheduler gets its budget and its ranking."""
    canvas, xs = Canvas(170), [55, 165, 275]  # narrow enough for a phone
    for x, name in zip(xs, ["round t − 2", "round t − 1", "round t"], strict=True):
        canvas.label(x, 12, name)
        canvas.box(x, 46, "confidences", "corrected", 100)
    canvas.box(260, 134, "verify the best K", "anchor", 130)
    canvas.arrow((55, 60), (55, 134), (195, 134), colour=BLUE)
    canvas.label(65, 90, "how many: the best K", BLUE, "start")
    canvas.arrow((275, 60), (275, 120), colour=GREEN)
    canvas.label(285, 90, "which", GREEN, "start")
    return canvas.show("The budget is fixed before the guesses that it will be spent on exist.")
