import json
import lzma
from collections import Counter

import pytest

from dspark_mini import DSparkError
from dspark_mini.prompts import Prompt, read_prompts, shipped_prompts
from dspark_mini.storage import DATA, atomic

FILES = {
    "a.jsonl": '{"prompt": "Café, 你好"}\n{"prompt": "Two"}\n',
    "b.jsonl": '{"turns": ["Café, 你好", "more"]}\n{"Turns": ["Two"]}\n',
    "c.jsonl": '{"messages": [{"role": "system", "content": "x"}, '
    '{"role": "user", "content": "Café, 你好"}]}\n{"prompt": "Two"}\n',
    "d.csv": 'id, Prompt \n1,"Café, 你好"\n,\n2,Two\n',
    "e.TXT": "Café, 你好\nTwo",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\n\n"])
def test_files_as_people_save_them(tmp_path, name, encoding, line_end):
    (tmp_path / name).write_bytes(FILES[name].replace("\n", line_end).encode(encoding))
    assert read_prompts(tmp_path / name) == [Prompt("Café, 你好", name[0]), Prompt("Two", name[0])]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": ', "line 2 is not a JSON"),
        ("p.jsonl", b'\n{"question": "a"}', "line 2 has no text"),
        ("p.jsonl", b'{"prompt": " "}', "line 1 has no text"),
        ("p.jsonl", b"\n\n", "no prompts"),
        ("p.csv", b"id;prompt\n1;a", "commas between columns"),
        ("p.csv", b"prompt\nHello, world", "line 2.*quotes"),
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
