import json
import lzma
import tracemalloc
from collections import Counter

import pytest

from dspark_mini import DSparkError
from dspark_mini.prompts import (
    Prompt,
    files,
    read_prompt_files,
    read_prompts,
    records,
    shipped_prompts,
    write_prompt_file,
)
from dspark_mini.storage import DATA, atomic

FILES = {
    "a.jsonl": '{"prompt": "Café, 你好"}\n{"prompt": "Two"}\n',
    "b.jsonl": '{"turns": ["Café, 你好", "more"]}\n{"Turns": ["Two"]}\n',
    "c.jsonl": '{"messages": [{"role": "user", "content": "Café, 你好"}, '
    '{"role": "assistant", "content": "x"}]}\n{"prompt": "Two"}\n',
    "d.csv": 'id, Prompt \n1,"Café, 你好"\n,\n2,Two\n',
    "e.TXT": "Café, 你好\nTwo",
    "f.csv": "sep=;\nMy prompts, week 1;\n;\nid;Prompt\n1;Café, 你好\nid;Prompt\n2;Two\n",
    "g.csv": '"prompt"\t"id"\nCafé, 你好\t1\n"Two"\t2\n',
    "h.tsv": "prompt\nCafé, 你好\nTwo\n",
    "i.json": '[\n{"prompt": "Café, 你好"},\n"Two"\n]',
    "k.json": '```json\n{"prompt": "Café, 你好"}\n{"prompt": "Two"}\n```',
    "l.jsonl": '["Café, 你好", {"prompt": "Two"}]',
    "m.csv": "```csv\nprompt\nCafé, 你好\nTwo\n```\n",
    "j.csv": 'id, prompt\n1, "Café, 你好"\n2, Two\n',
}
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Hi "}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"name": "look"}]}
CHAT = [SYSTEM, USER, CALL, {"role": "tool", "content": "7"}, {"role": "user", "content": "A\nB"}]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", line_end).encode(encoding))
    assert read_prompts(tmp_path / name) == [Prompt("Café, 你好", name[0]), Prompt("Two", name[0])]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2 is not valid JSON"),
        ("p.jsonl", b'\n{"question": "a"}', "line 2 has no text"),
        ("p.jsonl", b'{"prompt": " "}', "line 1 has no text"),
        ("p.jsonl", b"\n\n", "no prompts"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: Message 1 needs"),
        ("p.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "image"),
        pytest.param("p.jsonl", b"\n" + b"[" * 100_000, "line 2 is nested too deeply", id="deep"),
        ("p.json", b'["a", 7]', "item 2 has no text"),
        ("p.json", b'\n["a",\n"b",]', "line 3 is not valid JSON"),
        ("p.jsonl.xz", lzma.compress(b'"a"')[:-9], "ended"),
        ("p.csv", b"id;question\n1;a", "no row names a 'prompt' column"),
        ("p.csv", b"prompt,Prompt\na,b", "two columns"),
        ("p.csv", b'Title\nid,prompt\n1,"a\nb"\n2,Hello, world', "line 5.*quotes"),
        pytest.param("p.txt", b"abc\n" * 9000 + b"\xe9\nb", "line 9001 is not UTF-8", id="late"),
        ("p.csv", b'prompt\n"never closed', "not valid CSV"),
        ("p.txt", "a\nCafé".encode("cp1252"), "line 2 is not UTF-8"),
        ("p.txt", "a".encode("utf-16-le"), "UTF-16"),
        ("p.xlsx", b"", "must end in"),
    ],
)
def test_bad_files_are_named_with_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DSparkError, match=f"{name}.*{message}"):
        read_prompts(tmp_path / name)


def test_a_conversation_is_kept_up_to_its_last_user_turn(tmp_path):
    parts = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]
    messages = [*CHAT[:-1], {"role": "user", "content": parts}, CALL]
    rows = [
        {"messages": messages},
        {"prompt": [dict(reversed(message.items())) for message in messages]},
        {"prompt": "Hi", "messages": messages},
        {"system": "Be brief.", "messages": messages[1:]},
    ]
    (tmp_path / "p.json").write_text(json.dumps(rows))
    [prompt] = set(read_prompts(tmp_path / "p.json"))
    assert prompt.content == CHAT and prompt.text == "Hi" and prompt != Prompt("Hi", "p")
    (tmp_path / "p.csv").write_text("system,prompt\nBe brief.,Hi\n,Hi\n")
    contents = [prompt.content for prompt in read_prompts(tmp_path / "p.csv")]
    assert contents == [[SYSTEM, {"role": "user", "content": "Hi"}], "Hi"]


def test_a_conversation_falls_in_the_split_of_its_first_user_turn():
    held_out = shipped_prompts("test", 1)[0].text
    assert Prompt.of([SYSTEM, USER | {"content": f" {held_out}\n"}, *CHAT[2:]], "").split == "test"


@pytest.mark.parametrize("name", ["p.jsonl", "p.jsonl.xz"])
def test_written_prompts_read_back(tmp_path, name):
    prompts = [Prompt("Café\u2028你好", "a"), Prompt.of(CHAT, "b")]
    write_prompt_file(tmp_path / name, prompts)
    assert read_prompts(tmp_path / name) == prompts
    assert (tmp_path / name).read_bytes().startswith(b"{") == (name == "p.jsonl")


def test_files_of_one_name_are_different_domains(tmp_path):
    names = ["a/test.txt", "b/test.txt", "b/test.csv", "b/other.txt", "a/../a/test.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("prompt\nHi" if name.endswith("csv") else "Hi")
    prompts = read_prompt_files(tmp_path / name for name in names)
    assert [prompt.domain for prompt in prompts] == ["a/test", "b/test.txt", "b/test.csv", "other"]


def test_a_domain_is_one_however_its_accents_are_stored(tmp_path):
    (tmp_path / "p.csv").write_bytes("domain,prompt\ncaf\xe9,a\ncafe\u0301,b".encode())
    assert {prompt.domain for prompt in read_prompts(tmp_path / "p.csv")} == {"caf\xe9"}


def test_long_cells_are_read_in_little_more_memory_than_the_file(tmp_path):
    (tmp_path / "p.csv").write_text("id,prompt\n" + f"1,{'x' * 200_000}\n" * 30)
    tracemalloc.start()
    prompts = read_prompts(tmp_path / "p.csv")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [len(prompt.text) for prompt in prompts] == [200_000] * 30 and peak < 1.5 * 6e6


@pytest.mark.parametrize(
    "module, limit", [(records, "MAX_FILE"), (records, "MAX_RECORD"), (files, "MAX_PROMPTS")]
)
def test_the_limits_hold_after_decompression(tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 500)
    (tmp_path / "p.txt.xz").write_bytes(lzma.compress((b"x" * 501 + b"\n") * 501))
    with pytest.raises(DSparkError, match="limit of 500"):
        read_prompts(tmp_path / "p.txt.xz")


def test_the_split_depends_on_the_text_alone():
    prompts = shipped_prompts()
    assert len({p.text for p in prompts}) == len(prompts)
    assert all(Prompt(p.text, "other").split == p.split for p in prompts[::-1][:200])
    counts = Counter((p.domain, p.split) for p in prompts)
    assert len(counts) == 9 and min(counts.values()) > 50


def test_the_corpus_answers_every_prompt():
    lines = lzma.decompress((DATA / "corpus" / "smollm2-135m.jsonl.xz").read_bytes()).splitlines()
    rows = [json.loads(line) for line in lines[1:]]
    assert [Prompt(row["prompt"], row["domain"]) for row in rows] == shipped_prompts()
    assert sum(len(row["token_ids"]) for row in rows) >= 3_000_000


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic(tmp_path / "file") as scratch:
        scratch.write_text("half")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
