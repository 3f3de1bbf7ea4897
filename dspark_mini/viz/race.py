"""Decoders side by side, replayed at the speeds that were recorded. It needs no kernel."""

import math
from collections.abc import Mapping, Sequence

from IPython.display import HTML

from dspark_mini.model.tokenizer import TextStream, Tokenizer
from dspark_mini.viz.interactive import slider
from dspark_mini.viz.style import as_text, caption, card, colours

#: For each pass: the seconds from the start to its end, and the tokens that it added.
Passes = Sequence[tuple[float, Sequence[int]]]
SLOW, UNWRITTEN = 8, "#d0d5db"

_DRAW = (
    "this.closest('.race').querySelectorAll('.lane').forEach(lane=>{let done=0,last=0;"
    "const passes=lane.querySelectorAll('[data-ms]');passes.forEach(pass=>{last=+pass.dataset.ms;"
    f"const on=last<=this.value;done+=on;pass.style.color=on?'':'{UNWRITTEN}'}});"
    "lane.querySelector('.clock').textContent="
    "done+' passes, '+(Math.min(last,this.value)/1000).toFixed(2)+' s'})"
)
_PLAY = (
    "const time=this.closest('.race').querySelector('input'),start=performance.now(),"
    "slow=this.dataset.slow;let shown=time.value=0;time.run=start;(function tick(){"
    "if(time.run!=start||time.value!=shown)return;"  # a later replay, or a drag, takes over
    "time.value=(performance.now()-start)/slow;shown=time.value;time.oninput();"
    "if(+shown<+time.max)requestAnimationFrame(tick)})()"
)
_START = (
    "if(!matchMedia('(prefers-reduced-motion)').matches)"
    "document.querySelectorAll('.race [data-slow=\"1\"]').forEach(button=>{"
    "const watch=new IntersectionObserver(seen=>{if(seen[0].isIntersecting){watch.disconnect();"
    "setTimeout(()=>button.click(),600)}},{threshold:0.5});watch.observe(button.closest('.race'))})"
)


def show_race(tokenizer: Tokenizer, runs: Mapping[str, Passes], note: str) -> HTML:
    """A lane for each run. It opens at the moment when the first one finishes."""
    ends = {name: math.ceil(1e3 * passes[-1][0]) for name, passes in runs.items()}
    now = min(ends.values())
    lanes = "".join(
        _lane(tokenizer, name, passes, colour, now)
        for (name, passes), colour in zip(runs.items(), colours(runs), strict=True)
    )
    look = "font:inherit;color:inherit;background:#eef1f4;padding:2px 10px;"
    look += "border:1px solid #b8c0c9;border-radius:4px"
    buttons = "".join(
        f'<button data-slow="{slow}" onclick="{_PLAY}" style="{look}">{text}</button>'
        for slow, text in [(1, "Replay"), (SLOW, f"{SLOW} times slower")]
    )
    return card(
        f'<div class="race"><div class="control" style="display:flex;gap:8px;margin-bottom:6px">'
        f"{buttons}</div>{slider('Time', max(ends.values()), now, _DRAW)}"
        f'<table style="width:100%;table-layout:fixed;margin:0;color:inherit">'
        f'<tr style="background:none">{lanes}</tr></table></div>'
        f"{caption(note)}<script>{_START}</script>",
        {name: {"seconds": ends[name] / 1e3, "passes": len(runs[name])} for name in runs},
    )


def _lane(tokenizer: Tokenizer, name: str, passes: Passes, colour: str, now: int) -> str:
    stream, spans, times = TextStream(tokenizer), [], [math.ceil(1e3 * t) for t, _ in passes]
    for ms, (_, tokens) in zip(times, passes, strict=True):
        pale = f' style="color:{UNWRITTEN}"' * (ms > now)
        text = "".join(map(stream.push, tokens)) + (stream.flush() if ms == times[-1] else "")
        spans.append(f'<span data-ms="{ms}"{pale}>{as_text(text)}</span>')
    clock = f"{sum(ms <= now for ms in times)} passes, {now / 1e3:.2f} s"
    font = "font:clamp(9px,2.4vw,12px)/1.35 ui-monospace,monospace;white-space:pre-wrap"
    return (
        '<td class="lane" style="vertical-align:top;text-align:left;padding:0 6px 0 0">'
        f'<div style="border-bottom:3px solid {colour};margin-bottom:4px"><b>{as_text(name)}</b> '
        f'<div class="clock">{clock}</div></div>'
        f'<div style="{font};overflow-wrap:anywhere">{"".join(spans)}</div></td>'
    )
