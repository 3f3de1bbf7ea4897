import pytest

from dspark_mini import DSparkError, Engine, load_drafter, scoreboard
from dspark_mini.evaluation.standings import standings
from dspark_mini.prompts import shipped_prompts


def test_rivals_write_the_same_text_and_their_speeds_follow_from_their_rounds(mini):
    dspark = load_drafter("dspark", mini)
    engines = {name: Engine(mini, dspark, "fixed") for name in ("one", "twin")}
    table = standings(mini, engines, shipped_prompts("test", 1), 24).set_index("decoder")
    tokens = 1 + table.accepted_length * table.rounds_per_request
    assert tokens.tolist() == pytest.approx([tokens.plain] * 3)
    assert (
        table.accepted_length.one == table.accepted_length.twin > table.accepted_length.plain == 1
    )
    ms = table.prefill_ms + table.rounds_per_request * table.round_ms
    assert table.speedup.tolist() == pytest.approx((ms.plain / ms).tolist())
    assert engines["one"].max_batch == 32
    with pytest.raises(DSparkError, match="'two' is none of plain, one, twin"):
        standings(mini, engines, [], rival="two")


def test_a_board_carries_earlier_chapters_forward_but_never_trains(mini, monkeypatch):
    assert list(scoreboard.earlier_rows(mini, 7)) == ["n-gram", "DFlash", "DSpark"]
    monkeypatch.setattr(scoreboard, "available_drafters", lambda _: ["dspark", "ngram"])
    assert list(scoreboard.earlier_rows(mini, 9)) == ["n-gram", "DSpark"]
