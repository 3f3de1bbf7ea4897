"""The lookup head: its matches, its exactness, its confidence and its file."""

import shutil
from dataclasses import replace

import pytest
import torch
from conftest import PARITY
from hypothesis import given
from hypothesis import strategies as st
from test_drafters import drafted
from test_gpu_path import Reads

from dspark_mini import DSparkError, Engine, compare, load_drafter
from dspark_mini.cli import fit_lookup as fit_command
from dspark_mini.cli.calibrate import calibrate
from dspark_mini.cli.options import Model, Output, Sampling
from dspark_mini.decode import begin
from dspark_mini.drafters.checkpoint import blank_model
from dspark_mini.drafters.loading import available_drafters, default_drafter, drafter_folder
from dspark_mini.drafters.lookup import LONGEST, LookupDrafter, LookupHead, Matches
from dspark_mini.drafters.lookup_file import LOOKUP, fastest_lookup, load_lookup, save_lookup
from dspark_mini.drafters.trained import seeded_weights
from dspark_mini.evaluation.exactness import audit, sequence_probabilities
from dspark_mini.model.reference import reference_generate, reference_model
from dspark_mini.prompts import shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.storage import DATA
from dspark_mini.training.lookup import fit_lookup
from dspark_mini.training.responses import respond

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=24), min_size=1, max_size=3)


def by_brute_force(sequence):
    for length in range(LONGEST, 0, -1):
        for end in range(len(sequence) - 1, length - 1, -1):
            if sequence[end - length : end] == sequence[-length:]:
                return sequence[end], length
    return sequence[-1], 0


@given(SEQUENCES, st.lists(st.integers(0, 2), max_size=10))
def test_the_candidate_follows_the_longest_latest_match_counting_guesses(sequences, guesses):
    matches = Matches(sequences)
    for guess in guesses:
        matches.push(torch.full((len(sequences),), guess))
    candidates, lengths, counts = matches.best()
    found = list(zip(candidates.tolist(), lengths.tolist(), strict=True))
    assert found == [by_brute_force(sequence + guesses) for sequence in sequences]
    alone = [Matches([sequence + guesses]).best()[2] for sequence in sequences]
    assert torch.equal(counts, torch.cat(alone))


def test_rival_matches_are_counted():
    _, _, counts = Matches([[1, 2, 7, 1, 2, 8, 3, 2, 8, 1, 2]]).best()
    assert counts.tolist() == [[2, 3, 1, 2]]


class Half(torch.nn.Module):
    def forward(self, length, clues, hidden):
        return torch.full(length.shape, 0.5), 3.0 * length - 2


class ReportsUnmixed(LookupDrafter):
    """Draws from the mixture, but tells the verifier the q that it started from."""

    def draft(self, cache, sequences, sampler):
        draft, look = super().draft(cache, sequences, sampler), self.looker(cache, sequences)
        previous = [self.base.anchors(sequences), *draft.tokens.unbind(1)[:-1]]
        unmixed = [sampler.probs(0.7 * look(tokens)[0].log()) for tokens in previous]
        return replace(draft, probs=torch.stack(unmixed, 1))


@pytest.fixture(scope="module")
def rivals(tiny, tiny_dspark):
    """A prompt that holds rival continuations of its own end, and a drafter lacking some tokens."""
    prompt = [5, 9, 2]
    for _ in range(3):  # the likely responses change with the prompt, so go round a few times
        likely = sequence_probabilities(tiny, prompt, 3, Sampler(1, 2, seed=0))
        prompt += [token for response in likely for token in (*response, 5, 9, 2)]
    likely = sequence_probabilities(tiny, prompt, 4, Sampler(1, 2, seed=0))
    outside = {response[1] for response in likely}
    vocabulary = torch.tensor([token for token in range(96) if token not in outside])
    base = blank_model(tiny_dspark.model.config, tiny, vocabulary).drafter().shortened(3)
    return prompt, base, outside


@pytest.mark.parametrize("scheduler", ["fixed", None, "prefix", "async"])
def test_sampling_is_exact_among_rival_repeats(tiny, rivals, scheduler):
    prompt, base, outside = rivals
    engine = Engine(tiny, LookupDrafter(base, Half()), scheduler, max_batch=250)
    assert audit(engine, prompt, 500, seed=0).passed
    if scheduler == "fixed":
        run = engine.generate([prompt] * 100, 4, 1, 2, seed=1)
        fates = {(t, fate) for c in run for t, fate in zip(c.token_ids, c.fates, strict=True)}
        assert any((token, "accepted") in fates for token in outside)


def test_its_fastest_form_is_exact_too_and_copies_outside_the_draft_vocabulary(tiny, rivals):
    prompt, base, outside = rivals
    with seeded_weights():
        head = LookupHead(tiny.config.hidden_size)
    engine = Engine(tiny, fastest_lookup(base, head), "fixed", max_batch=250)
    assert audit(engine, prompt, 500, seed=0).passed
    run = engine.generate([prompt] * 100, 4, 1, 2, seed=1)
    fates = {(t, fate) for c in run for t, fate in zip(c.token_ids, c.fates, strict=True)}
    assert any((token, "accepted") in fates for token in outside)


def test_the_audit_catches_a_head_that_reports_the_unmixed_q(tiny, rivals):
    prompt, base, _ = rivals
    engine = Engine(tiny, ReportsUnmixed(base, Half()), "fixed", max_batch=250)
    assert not audit(engine, prompt, 500, seed=0).passed


@pytest.mark.parametrize("kind", ["dspark", "dflash", "eagle3"])
def test_greedy_output_equals_that_of_transformers(mini, kind):
    shipped = load_drafter("dspark-lookup", mini)
    drafter = LookupDrafter(load_drafter(kind, mini), shipped.head)
    prompts = [mini.encode("red fish, blue fish, red fish, old fish, red"), mini.encode("Hi")]
    run, reference = Engine(mini, drafter, "fixed").generate(prompts, 24, 0), reference_model(mini)
    assert [c.token_ids for c in run] == [reference_generate(reference, p, 24, 0) for p in prompts]


def test_with_no_weight_it_is_its_base_and_with_all_it_copies(mini):
    class Fixed(torch.nn.Module):
        def forward(self, length, clues, hidden):
            return torch.full(length.shape, weight), torch.zeros(length.shape)

    base, tokens = load_drafter("dspark", mini), [7, 20, 21, 22, 7]
    weight = 0.0
    ours, its = (drafted(d, mini, tokens, Sampler(0)) for d in (LookupDrafter(base, Fixed()), base))
    assert torch.equal(ours.tokens, its.tokens)
    weight = 1.0
    copied = drafted(LookupDrafter(base, Fixed()), mini, tokens, Sampler(1, seed=0))
    assert copied.tokens.tolist() == [[20, 21, 22, 7, 20, 21, 22]]


def test_a_confidence_depends_on_earlier_guesses_and_not_on_its_own(mini):
    drafter, tokens = load_drafter("dspark-lookup", mini), mini.encode("a b a c a b a")
    drafts = [drafted(drafter, mini, tokens, Sampler(1.5, seed=seed)) for seed in range(8)]
    for one, other in zip(drafts, drafts[1:], strict=False):
        same = int((one.tokens == other.tokens).cumprod(1).sum())
        equal = (one.confidence_logits == other.confidence_logits)[0]
        assert equal[: same + 1].all() and not equal[same + 1]


def test_it_reads_from_the_device_no_more_than_its_base(tiny_on_torch, monkeypatch):
    tiny = tiny_on_torch
    drafter = LookupDrafter(
        load_drafter(PARITY / "dspark_markov", tiny), LookupHead(tiny.config.hidden_size)
    )
    requests = [begin(tiny, prompt, 30, []) for prompt in ([1, 2, 1, 2], [3])]
    batch = Engine(tiny, drafter, "fixed").new_batch(requests, Sampler(seed=0, lazy=True))
    batch.admit(list(enumerate(requests)))
    with Reads(monkeypatch) as reads:
        batch.step()
    assert reads.count == 2


def test_one_command_fits_a_shipped_drafter_without_writing_into_the_package(mini, monkeypatch):
    monkeypatch.setattr(fit_command, "CALIBRATION_PROMPTS", 6)
    before = {path: path.stat().st_mtime_ns for path in DATA.rglob("*")}
    fit_command.fit_lookup(Model("qwen3-mini"), "dflash", responses=8)
    calibrate(Model("qwen3-mini"), Sampling(), Output(), "dspark", per_domain=2, replace=True)
    assert before == {path: path.stat().st_mtime_ns for path in DATA.rglob("*")}
    assert load_drafter("dflash-lookup", mini).calibration is not None
    shipped = load_drafter(drafter_folder("dspark", mini), mini).calibration
    assert load_drafter("dspark", mini).calibration not in (None, shipped)
    with pytest.raises(DSparkError, match="--replace"):
        fit_command.fit_lookup(Model("qwen3-mini"), "dflash")


def test_a_fitted_head_gains_on_other_prompts(mini):
    base = load_drafter("dflash", mini)
    drafter = fit_lookup(base, respond(mini, shipped_prompts("validation", 8), 64, seed=0))
    prompts = shipped_prompts("test", 6)
    table = compare(mini, {"base": base, "lookup": drafter}, prompts, 64, seed=0)
    assert table.gain_low[1] > 0


def test_a_head_opens_only_as_it_was_saved(tiny, tiny_dspark, tmp_path):
    class Mine(LookupHead):
        pass

    path, width = tmp_path / LOOKUP, tiny.config.hidden_size
    save_lookup(saved := LookupDrafter(tiny_dspark, Mine(width, 5)), path)
    loaded = load_lookup(path, tiny_dspark, Mine(width, 5))
    torch.testing.assert_close(loaded.head.state_dict(), saved.head.state_dict(), atol=0, rtol=0)
    with pytest.raises(DSparkError, match="your own class, Mine"):
        load_lookup(path, tiny_dspark)
    with pytest.raises(DSparkError, match="other weights"):
        load_lookup(path, load_drafter(PARITY / "dflash", tiny), Mine(width, 5))
    with pytest.raises(DSparkError, match="not a lookup head"):
        load_lookup(PARITY / "dflash" / "model.safetensors", tiny_dspark)


def test_the_shipped_head_does_not_hide_the_users_drafter(mini, tmp_path, monkeypatch):
    assert default_drafter(mini) == "dspark-lookup" in available_drafters(mini)
    ignore = shutil.ignore_patterns("lookup*")
    shutil.copytree(drafter_folder("dspark", mini), tmp_path / "dspark", ignore=ignore)
    monkeypatch.chdir(tmp_path)
    assert default_drafter(mini) == "dspark"
    with pytest.raises(DSparkError, match="dspark fit-lookup"):
        load_drafter("dspark-lookup", mini)
