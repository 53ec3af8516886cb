import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.errors import InputError
from canter.llm import read_prompts

ROWS = [{"prompt": "Smaller, 4 or 8?", "answer": "4"}, {"prompt": "Café", "answer": "x"}]
FILES = [
    ("jsonl", '{"prompt": "Smaller, 4 or 8?", "answer": "4"}\n\n{"Prompt": "Café", "ANSWER": "x"}\n'),
    ("json", json.dumps(ROWS, indent=2)),
    ("json", json.dumps({"name": "sums", "data": ROWS})),
    ("JSON", "\n".join(map(json.dumps, ROWS))),
    ("csv", 'prompt,answer\n"Smaller, 4 or 8?",4\n\n,\nCafé,x'),
    ("csv", "sep=;\nMy prompts;;\n\n Question ;ANSWER;\nSmaller, 4 or 8?;4;\nCafé; x;\n"),
    ("tsv", "Answer\tPrompt\n4\tSmaller, 4 or 8?\nx\tCafé\n"),
]


def read(folder, suffix, text, encoding="utf-8"):
    (folder / f"p.{suffix}").write_bytes(text.encode(encoding))
    return read_prompts(folder / f"p.{suffix}")


@pytest.mark.parametrize("suffix, text", FILES)
def test_files_as_people_save_them(tmp_path, suffix, text):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        assert read(tmp_path, suffix, text.replace("\n", newline), encoding) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_byte_order_mark(tmp_path, encoding):
    assert read(tmp_path, "txt", "\ufeffCafé\n\ufeff日本", encoding) == [{"prompt": "Café"}, {"prompt": "日本"}]


@pytest.mark.parametrize("suffix, header", [("txt", ""), ("csv", "Prompt\r\n")])
def test_a_prompt_a_line(tmp_path, suffix, header):
    found = read(tmp_path, suffix, f"{header}Smaller, 4 or 8?\r\n  \r\nCafé \r\n", "utf-8-sig")
    assert found == [{"prompt": row["prompt"]} for row in ROWS]


def test_chats_and_fields_that_only_some_rows_have(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    found = read(tmp_path, "jsonl", "\n".join(map(json.dumps, [{"messages": chat, "Right Answer": 3}, "plain", chat])))
    assert [(row["prompt"], row["right_answer"]) for row in found] == [(chat, 3), ("plain", None), (chat, None)]


@given(
    st.lists(st.text('ab ,;"\t\n|é\u2028', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_what_python_writes_is_read_back(tmp_path, prompts, delimiter):
    rows = [{"prompt": prompt, "answer": str(index)} for index, prompt in enumerate(prompts)]
    with (tmp_path / "p.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([rows[0].keys(), *(row.values() for row in rows)])
    assert read_prompts(tmp_path / "p.csv") == rows
    assert read(tmp_path, "jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)) == rows


@pytest.mark.parametrize(
    "suffix, text, message",
    [
        ("jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "Line 3 .* not valid JSON"),
        ("jsonl", '{"prompt": "a"}\n{"prompt": " "}', "Line 2 .* empty prompt"),
        ("jsonl", '{"prompt": "a"}\n{"promt": "b"}', "Line 2 .* has no prompt"),
        ("jsonl", '{"prompt": "a", "prompt": "b"}', "Line 1 .* twice"),
        ("jsonl", '{"prompt": [{"role": "user", "content": ""}]}', "Line 1 .* empty prompt"),
        ("jsonl", '{"prompt": "\\ud83d"}', "Line 1 .* surrogate"),
        ("json", '[\n{"prompt": "a"},\n{"prompt": 3}\n]', "Line 3 .* bad prompt"),
        ("json", '[\n{"prompt": "a"},\n{"prompt" 3}\n]', "Line 3 .* not valid JSON"),
        ("json", "[]", "holds no prompts"),
        ("csv", 'prompt,answer\n"a\nb",1\nSmaller, 4 or 8?,4', "Line 4 .* 3 cells, but the header has 2"),
        ("csv", "prompt,answer\na", "Line 2 .* 1 cells"),
        ("csv", 'prompt,answer\na,1\n"b,2\nc,3', "Line 3 .* quote"),
        ("csv", "prompt,answer\n,1", "Line 2 .* empty prompt"),
        ("csv", "a,1\nb,2", "Line 1 .* must be a header"),
        ("csv", "input,kind\nWhy?,question\nSo.,remark", "Line 1 .* must be a header"),
        ("csv", "prompt,Prompt\na,b", "two columns"),
        ("txt", "a\nCafé", "Line 2 .* not UTF-8"),
        ("txt", "\n\n", "holds no prompts"),
        ("xlsx", "a", "Cannot tell the format"),
    ],
)
def test_a_bad_row_is_named_by_line(tmp_path, suffix, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, suffix, text, "cp1252")
