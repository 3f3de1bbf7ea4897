"""Prompts on their way in, and text on its way out."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, processors

from dspark_mini import DSparkError
from dspark_mini.model.tokenizer import TextStream, Tokenizer
from dspark_mini.prompts import Prompt

BYTES = ["<0x0A>", "<0x20>", "<0xE2>", "<0x82>", "<0xAC>"]  # the last three spell the euro sign
NAMES = ["<s>", "</s>", *BYTES, "▁", "y", "e", "s", "yes", "▁yes", "▁no"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
    {"role": "assistant", "content": "C"},
    {"role": "user", "content": "D"},
]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A tokenizer built like Llama 2's, which here adds both BOS and EOS."""
    model = tokenizers.models.Unigram([(name, -1.0) for name in NAMES], 0, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(NAMES[:2])
    backend.normalizer = normalizers.Replace(" ", "▁")
    ends = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def ids(*names):
    return [NAMES.index(name) for name in names]


def with_template(mini, folder, template):
    shutil.copy(mini.tokenizer.folder / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Tokenizer(folder)


def check_stream(tokenizer, tokens):
    stream, shown, whole = TextStream(tokenizer), "", tokenizer.decode(tokens)
    for end, token in enumerate(tokens, 1):
        shown += stream.push(token)
        so_far = tokenizer.text_so_far(tokens[:end])
        assert so_far.startswith(shown) and whole.startswith(so_far)
    assert shown + stream.flush() == whole


@settings(max_examples=400)
@given(st.lists(st.integers(0, len(NAMES)), max_size=8))  # the last id has no token
def test_a_sentencepiece_stream_ends_as_the_whole_text(sentencepiece, tokens):
    check_stream(sentencepiece, tokens)


@given(st.data())
def test_a_byte_level_stream_ends_as_the_whole_text(mini, data):
    parts = mini.tokenizer.encode("é 你🙂<|im_end|> the")
    check_stream(mini.tokenizer, data.draw(st.lists(st.sampled_from(parts), max_size=12)))


def test_a_stream_waits_only_for_bytes_that_may_yet_be_spoiled(sentencepiece):
    reply, stream = ids("yes", "<0x0A>", "<0xE2>", "▁no"), TextStream(sentencepiece)
    assert [stream.push(token) for token in reply] == ["yes", "", "", "\ufffd\ufffd no"]
    assert sentencepiece.text_so_far(reply[:3]) == "yes"
    assert sentencepiece.text_so_far(reply) == "".join(sentencepiece.pieces(reply))


def test_pieces_keep_their_spaces(sentencepiece):
    alone = [sentencepiece.pieces([token]) for token in ids("▁yes", "yes", "▁")]
    assert alone == [[" yes"], ["yes"], [" "]]
    assert sentencepiece.pieces(ids(*BYTES, "</s>")) == ["\n", " ", "", "", "€", "</s>"]


def test_pieces_never_split_a_character(mini):
    text = "naïve 你好 🙂\n"
    pieces = mini.tokenizer.pieces(mini.tokenizer.encode(text))
    assert "".join(pieces) == text and "" in pieces


def test_raw_text_gets_one_bos_if_the_model_has_one(sentencepiece, mini):
    for text in ("yes no", "<s>yes no"):
        assert sentencepiece.encode_raw(text) == ids("<s>", "yes", "▁no")
    assert mini.tokenizer.decode(mini.encode_raw(" Once"), keep_special=True) == " Once"


def test_a_conversation_reaches_the_model_whole(mini):
    turns = ["system\nBe brief.", "user\nA\nB", "assistant\nC", "user\nD"]
    expected = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert mini.tokenizer.decode(mini.encode(CHAT), keep_special=True).startswith(expected)
    assert mini.encode(Prompt.of(CHAT, "chat")) == mini.encode(CHAT)
    assert mini.encode(CHAT[-1:]) == mini.encode("D")


@pytest.mark.parametrize(
    "template, named",
    [
        ("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}", "'system'"),
        ("{{ raise_exception('Roles must alternate') }}", "must alternate"),
    ],
)
def test_a_template_may_not_drop_a_message(mini, tmp_path, template, named):
    with pytest.raises(DSparkError, match=named):
        with_template(mini, tmp_path, template).encode_chat(CHAT)


def test_identity_follows_the_template_and_not_the_folder(mini, tmp_path):
    (tmp_path / "copy").mkdir()
    first = with_template(mini, tmp_path, "a").identity
    assert first == with_template(mini, tmp_path / "copy", "a").identity
    second = with_template(mini, tmp_path, "b").identity
    (tmp_path / "chat_template.jinja").write_text("c")
    assert len({first, second, Tokenizer(tmp_path).identity}) == 3


@pytest.mark.parametrize(
    "prompt, named",
    [
        (b"text", "not bytes"),
        ({1: "text"}, "not dict"),
        ({1, 2}, "set"),
        (pd.DataFrame({0: ["text"]}), "not DataFrame"),
        (None, "not NoneType"),
        (["a", "b"], "holds 'a'"),
        ([True], "holds True"),
        ([4096], "0 to 4095"),
        (CHAT[:3], "must end with"),
        (CHAT[:1], "no text"),
        ([], "empty"),
    ],
)
def test_wrong_containers_are_refused(mini, prompt, named):
    with pytest.raises(DSparkError, match=named):
        mini.encode(prompt)


def test_token_ids_may_come_in_any_array(mini):
    for kind in (tuple, np.array, torch.tensor, lambda ids: list(np.array(ids))):
        assert mini.encode(kind([5, 6])) == [5, 6]
