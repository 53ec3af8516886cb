import csv
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.data import room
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


@given(
    st.lists(st.tuples(*[st.text('a ,;"\t\n')] * 2).filter(lambda row: row[1].strip()), min_size=1, max_size=3),
    st.sampled_from([",", ", ", ";", "\t"]),
)
def test_spaces_inside_quotes_are_kept_and_others_are_not(tmp_path, rows, comma):
    quoted = [[f'"{cell.replace(chr(34), chr(34) * 2)}"' for cell in row] for row in rows]
    lines = [comma.join([note, ' 5" ', prompt]) for note, prompt in quoted]
    found = read(tmp_path, "csv", "\n".join([comma.join(["note", "size", '" prompt"']), *lines]))
    assert found == [{"prompt": prompt, "note": note, "size": '5"'} for note, prompt in rows]


@pytest.mark.parametrize("name", ["data", "données", 'a"b'])
def test_only_the_objects_own_list_holds_the_prompts(tmp_path, name):
    whole = {"about": {name: ["a note"]}, "form": f'"{name}": ["x"]', name: ROWS, "more": {name: [1]}}
    assert read(tmp_path, "json", json.dumps(whole, indent=1)) == ROWS


def test_memory_follows_the_file_when_each_row_has_a_field_of_its_own(tmp_path):
    text = "\n".join(json.dumps({"prompt": "a", f"f{row}": row}) for row in range(3000))
    tracemalloc.start()
    found, peak = read(tmp_path, "jsonl", text), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(text)
    assert (found[5]["f5"], found[5]["f6"]) == (5, None)
    with pytest.raises(KeyError):
        found[5]["g"]


def test_the_usual_roles_are_known_in_any_case_and_others_stay(tmp_path):
    chat = [{"Role": role, "content": "a"} for role in ("SYSTEM", " User ", "Narrator")]
    found = read(tmp_path, "jsonl", json.dumps({"messages": chat}))[0]["prompt"]
    assert [message["role"] for message in found] == ["system", "user", "Narrator"]


def test_a_file_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "free_memory", lambda: 2**27)
    with (tmp_path / "p.jsonl").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(InputError, match=r"p\.jsonl needs at least 3\.0 GiB of memory, and 128\.0 MiB is free"):
        read_prompts(tmp_path / "p.jsonl")
    with pytest.raises(InputError, match=r"p\.txt needs at least 1,008\.0 MiB"):
        read(tmp_path, "txt", "a\n" * 2**22)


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
        ("json", '[\n{"prompt": "a"},\n]', "not valid JSON: .*comma before"),
        ("jsonl", '// Ours\n{"prompt": "a"}', "Line 1 .* no comments"),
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
