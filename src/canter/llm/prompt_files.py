"""Reading prompts from JSON Lines, JSON, CSV, Parquet and plain text, or taking them from a list or a dataset."""

import csv
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from canter.data.room import check_fits
from canter.errors import InputError, one_line, require
from canter.llm.prompts import PROMPT_FIELDS, as_chat, is_empty

Rows = Iterator[tuple[int, object]]  # Each with the line that it starts on.
Numbered = list[tuple[int, dict[str, object]]]
_PARQUET = ".parquet"
_NAMES = f"{', '.join(map(repr, PROMPT_FIELDS[:-1]))} or {PROMPT_FIELDS[-1]!r}"
_FILLED = re.compile(r"[^\s\ufeff]")
_NO_DELIMITER = "\x1f"
_COPIES = 3  # Of a file's text, that are held at once while it is read.
_ROW_BYTES = 256  # The least that Python takes for a row.
_ROWS_BETWEEN_CHECKS = 1 << 16
_ROLES = ("system", "developer", "user", "assistant", "tool")
_ADVICE = "Split the file."


class _BadLine(Exception):
    """Holds a line's number, and what is wrong with it."""


class _SparseRow(dict[str, object]):
    """A row of a file with too many `fields` to write each into every row. It has None for those that it lacks."""

    def __init__(self, own: dict[str, object], fields: dict[str, None]) -> None:
        super().__init__(own)
        self.fields = fields

    def __missing__(self, name: str) -> None:
        return self.fields[name]


def read_prompts(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The rows of the file at `path`, each with its text or chat as "prompt", and its other fields in lower case.

    The name's ending gives the format: .jsonl, .json, .csv, .tsv, .parquet, or .txt for a prompt a line.
    """
    return [item for _, item in numbered_prompts(Path(path))]


def numbered_prompts(path: Path) -> Numbered:
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table, ".txt": _lines}
    if path.suffix.lower() not in (endings := [*readers, _PARQUET]):
        raise InputError(f"Cannot tell the format of {path}. Its name must end in one of {', '.join(endings)}.")
    try:
        check_fits(_COPIES * path.stat().st_size, f"Reading {path}", _ADVICE)
        if path.suffix.lower() == _PARQUET:
            found, lines = _parquet(path), 0
        else:
            text = _decoded(path.read_bytes())
            found, lines = readers[path.suffix.lower()](text), text.count("\n")
        rows = []
        for line, row in found:
            rows.append((line, _item(line, row)))
            if not len(rows) % _ROWS_BETWEEN_CHECKS:  # Short rows take far more memory than their text.
                check_fits(_ROW_BYTES * len(rows) * (lines / line - 1), f"Reading {path}", _ADVICE)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except _BadLine as bad:
        raise InputError(f"{unit_of(path).capitalize()} {bad.args[0]} of {path} {bad.args[1]}") from None
    return _evened(rows, str(path))


def unit_of(path: Path) -> str:
    """What the numbers of a file's prompts count."""
    return "row" if path.suffix.lower() == _PARQUET else "line"


def given_prompts(given: object, name: str) -> Numbered:
    """The rows of a list or a dataset, from 0. Code wrote the names of their fields, so those stay as they are."""
    kind = type(given).__name__
    if isinstance(given, Mapping) or hasattr(given, "keys"):
        advice = "Choose a split, as in dataset['train']" if kind.endswith("DatasetDict") else "Give a list of its rows"
        raise InputError(f"{name} must be a file, a list or a Dataset, not a {kind}. {advice}.")
    if not (isinstance(given, Sized) and hasattr(given, "__getitem__")):
        raise InputError(f"{name} must have a length and an order, which this {kind} lacks. Give a list of its rows.")
    rows = given if isinstance(given, Iterable) else (given[index] for index in range(len(given)))
    try:
        return _evened([(number, _item(number, row, str)) for number, row in enumerate(rows)], name)
    except _BadLine as bad:
        raise InputError(f"Item {bad.args[0]} of {name} {bad.args[1]}") from None


def _evened(rows: Numbered, source: str) -> Numbered:
    """Every row with every field."""
    if not rows:
        raise InputError(f"{source} holds no prompts.")
    absent = {name: None for _, item in rows for name in item}
    if len(rows) * len(absent) > 16 * sum(len(item) for _, item in rows) + 100_000:
        return [(line, _SparseRow(item, absent)) for line, item in rows]
    for index, (line, item) in enumerate(rows):
        rows[index] = line, {**absent, **item}
    return rows


def _parquet(path: Path) -> Rows:
    arrow, parquet = require("pyarrow", "llm"), require("pyarrow.parquet", "llm")
    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream)
            unpacked = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
            check_fits(_COPIES * unpacked + _ROW_BYTES * file.metadata.num_rows, f"Reading {path}", _ADVICE)
            yield from enumerate((row for batch in file.iter_batches() for row in batch.to_pylist()), 1)
    except arrow.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {one_line(error)}") from error


def _decoded(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise _BadLine(line, f"is not {error.encoding.upper()}. Save the file as UTF-8.") from None
    # Files that were joined end to end have a byte-order mark at the start of each.
    text = re.sub("(?m)^\ufeff+", "", text.replace("\r\n", "\n").replace("\r", "\n")).removesuffix("\x1a")
    if "\0" in text:
        raise _BadLine(text.count("\n", 0, text.index("\0")) + 1, "is not text. Save the file as UTF-8.")
    return text


def _name(written: str) -> str:
    """A field's name as a reward function's argument spells it."""
    return re.sub(r"[\s-]+", "_", written.strip().lower())


def _message(written: dict[str, object]) -> dict[str, object]:
    """Chat templates compare roles exactly, and many skip a message whose role they do not know."""
    # In a table, every message has the keys of all, and a template takes "tool_calls": None for a call.
    message = {_name(key): value for key, value in written.items() if value is not None or key == "content"}
    if isinstance(role := message.get("role"), str) and _name(role) in _ROLES:
        message["role"] = _name(role)
    return message


def _item(line: int, row: object, rename: Callable[[str], str] = _name) -> dict[str, object]:
    row = row if isinstance(row, Mapping) else {"prompt": row}
    fields = {rename(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise _BadLine(line, f"has two fields of one name among {list(row)}.")
    source = next((name for name in PROMPT_FIELDS if name in fields), None)
    if source is None:
        raise _BadLine(line, f"has no prompt: its fields are {list(row)}, and one must be {_NAMES}.")
    prompt = fields.pop(source)
    if isinstance(prompt, list):
        prompt = [_message(each) if isinstance(each, dict) else each for each in prompt]
    if is_empty(prompt):
        raise _BadLine(line, "has an empty prompt.")
    try:
        prompt = prompt if isinstance(prompt, str) else as_chat(prompt)
        json.dumps(prompt, ensure_ascii=False, default=str).encode()
    except InputError as error:
        raise _BadLine(line, f"has a bad prompt. {error}") from None
    except UnicodeEncodeError:
        raise _BadLine(line, "has half of a surrogate pair, which is no character.") from None
    return {"prompt": prompt, **fields}


def _split(text: str) -> Iterator[str]:
    """The lines with their ends, one at a time."""
    return (found.group() for found in re.finditer(r".*\n|.+", text))


def _lines(text: str) -> Rows:
    return ((number, line.strip()) for number, line in enumerate(_split(text), 1) if line.strip())


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it gives one field twice")
    return found


def _json(text: str) -> Rows:
    """Values one after another, or one list of them, which may be the only list in an object."""
    following = _json_values(text, 0, "")
    first = list(itertools.islice(following, 2))
    values: Iterable[tuple[int, int, object]] = itertools.chain(first, following)
    if len(first) == 1:
        _, start, whole = first[0]
        if isinstance(whole, dict) and not any(_name(name) in PROMPT_FIELDS for name in whole):
            lists = [at for _, at, value in _json_values(text, start + 1, "}") if isinstance(value, list)]
            if len(lists) == 1:
                values = _json_values(text, lists[0] + 1, "]")
        elif isinstance(whole, list) and not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in whole):
            values = _json_values(text, start + 1, "]")
        elif whole == []:
            values = []
    return ((line, value) for line, _, value in values)


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 3]
    if rest.startswith(("#", "//", "/*", "```")):
        return "JSON has no comments or Markdown fences"
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f"remove the comma before {rest[0]}"
    return error.msg.removesuffix(" at")


def _json_values(text: str, position: int, closing: str) -> Iterator[tuple[int, int, object]]:
    """Each value's line, offset and content, up to `closing` or the end. An object's names count as values."""
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=_unique), 1, 0
    while (found := _FILLED.search(text, position)) and text[start := found.start()] != closing:
        if closing and text[start] in ",:":
            position = start + 1
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that is cut short fails only where the next one starts.
            last = text.count("\n", 0, len(text[: error.pos].rstrip())) + 1
            where = last if text[start] == "{" and last == line else error.lineno
            raise _BadLine(where, f"is not valid JSON: {_cause(error)}.") from None
        except (ValueError, RecursionError) as error:
            raise _BadLine(line, f"cannot be read: {error}.") from None
        yield line, start, value


def _filled_cells(line: str, delimiter: str) -> list[str]:
    return [cell for cell in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []) if cell]


def _find_header(lines: list[str]) -> tuple[int, str]:
    """The index of the first line that names a prompt column, below any title, and its delimiter."""
    for index, line in enumerate(lines):
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|"):
            cells = _filled_cells(line, delimiter)
            # Below a row as wide as itself, it is data that happens to hold such a word.
            if any(_name(cell) in PROMPT_FIELDS for cell in cells) and all(
                len(_filled_cells(above, delimiter)) < max(len(cells), 2) for above in lines[:index]
            ):
                return index, delimiter
    raise _BadLine(1, f"must be a header with a column named {_NAMES}.")


def _trimmed(cells: list[str], record: str) -> list[str]:
    """Spaces around a cell are layout, unless they are inside its quotes. `record` is the row as written."""
    trimmed, position = [], 0
    for cell in cells:
        while record.startswith(" ", position):
            position += 1
        quoted = record.startswith('"', position)
        trimmed.append(cell if quoted else cell.strip())
        position += len(cell) + 1 + (cell.count('"') + 2 if quoted else 0)
    return trimmed


def _records(text: str, skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells, from below the `skipped` lines."""
    ahead, behind = itertools.tee(itertools.islice(_split(text), skipped, None))
    reader, read = csv.reader(ahead, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for cells in reader:
            yield skipped + read + 1, _trimmed(cells, "".join(itertools.islice(behind, reader.line_num - read)))
            read = reader.line_num
    except csv.Error as error:
        fault = f"has a quote out of place ({error}). Write a quote inside a cell twice."
        raise _BadLine(skipped + read + 1, fault) from None
    finally:
        csv.field_size_limit(limit)


def _table(text: str) -> Rows:
    if not _FILLED.search(text):
        return
    skipped, delimiter = _find_header([line.removesuffix("\n") for line in itertools.islice(_split(text), 20)])
    rows = _records(text, skipped, delimiter)
    line, written = next(rows)
    header = [name.strip() for name in written]
    names = [name for name in header if name]
    if len(set(map(_name, names))) < len(names):
        raise _BadLine(line, f"has two columns of one name among {names}.")
    width = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in rows:
        if not any(map(str.strip, cells)) or cells == written:
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise _BadLine(
                line,
                f"has {len(cells)} cells, but the header has {width}. Put quotes around a cell with {delimiter!r}.",
            )
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}
