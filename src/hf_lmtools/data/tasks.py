"""Reads instruction data in the layouts of the common datasets."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..models.xbridge.prompts import Context
from .corpus import Row
from .files import read_lines
from .tables import Table, column_key, is_table, read_table

# These are in order of preference, since a table may have several of them.
CHAT_COLUMNS = ("messages", "conversations")
REQUEST_COLUMNS = ("instruction", "question", "problem", "query", "prompt", "document", "article", "text", "input")
ANSWER_COLUMNS = ("output", "response", "solution", "answer", "completion", "summary", "highlights", "english")
INPUT_COLUMNS = ("input", "context")  # Alpaca and Dolly have these beside the instruction.
CORRECT_ANSWER_COLUMN = re.compile(
    r"(correct|right|gold|final|expected|reference|ideal)_(answer|output|response|solution)|ground_truth"
)
ANSWER_WORDS = re.compile(
    "answer|output|response|repl[yi]|solution|completion|summar|target|label|reference|gold|chosen"
)
METADATA_COLUMN = re.compile(
    r"|(\w+_)?(id|idx|index|url)|system|source|category|topic|subject|title|type|level|lang(uage)?|split"
)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
CALCULATION, FINAL_LINE = re.compile(r"<<[^<>]*=[^<>]*>>"), re.compile(r"\n#### (-?[\d,.]+)$")


def read_task_rows(data: Any) -> list[Row]:
    """Reads instruction data, chats or bare prompts.

    The columns are recognised by name: `question` and `answer`, `instruction` and `output`, `text` and `summary`,
    `messages`, a `prompt` alone, and their usual synonyms. Data that is already translated has the columns `source`,
    `src_lang` and `english`, and optionally `target` and `tgt_lang`.

    Args:
        data: a table file, `hub:owner/name[:subset][@split]`, a `datasets.Dataset`, a list of rows or of prompts, or a
            text file with one prompt per line.

    Returns:
        Rows for `complete_task_rows`. Each has an English `request`, or else a `source` and its `src_lang`. It may also
        have the answer in `english`, that answer's translation in `target` with `tgt_lang`, and earlier chat messages
        in `context`.

    Raises:
        ValueError: if the columns are not recognised, it is unclear which one is the answer, or a cell is empty.
    """
    if not is_table(data, _is_known):
        data = [line for line in read_lines(Path(data)) if line]
    if isinstance(data, list) and all(isinstance(row, str) for row in data):
        data = {"prompt": data}
    table = read_table(data, _is_known, header="question,answer")
    columns = {column_key(column): column for column in table.columns}

    def first_of(names: tuple[str, ...]) -> str | None:
        return next((columns[name] for name in names if name in columns), None)

    if chats := first_of(CHAT_COLUMNS):
        return list(_chat_rows(table, chats))
    if "src_lang" in columns or (request := first_of(REQUEST_COLUMNS)) is None:
        return _translated_rows(table, columns)
    fields = {"request": table.texts(request)}
    if request.lower() == "instruction" and (extra := first_of(INPUT_COLUMNS)):
        pairs = zip(fields["request"], table.texts(extra, may_be_empty=True, may_be_absent=True), strict=True)
        fields["request"] = [f"{instruction}\n\n{more}".strip() for instruction, more in pairs]
    if answer := first_of(ANSWER_COLUMNS) or _other_answer_column(table, columns, column_key(request)):
        fields["english"] = list(map(_strip_gsm8k_markup, table.texts(answer)))
    rows = _columns_to_rows(fields)
    if "system" in columns:
        for row, system in zip(rows, table.texts(columns["system"], True, True), strict=True):
            row["context"] = Context(system).messages()
    return rows


def _is_known(column: str) -> bool:
    return column_key(column) in ("source", *CHAT_COLUMNS, *REQUEST_COLUMNS)


def _other_answer_column(table: Table, columns: dict[str, str], request: str) -> str | None:
    """Finds an answer column with a less usual name, such as `Correct Answer`.

    Without an answer column the LLM generates the answers. So a column that might hold them raises an error, instead of
    being silently ignored.
    """
    if len(found := [columns[name] for name in columns if CORRECT_ANSWER_COLUMN.fullmatch(name)]) == 1:
        return found[0]
    others = [name for name in columns if name not in (request, *INPUT_COLUMNS) and not METADATA_COLUMN.fullmatch(name)]
    likely = [name for name in others if ANSWER_WORDS.search(name)]
    if candidates := likely or (others if request != "prompt" else []):
        raise ValueError(
            f"{table.name}: is {columns[candidates[0]]!r} the answer? Name it 'answer'. For the LLM to write the "
            "answers, remove it, or keep only a column 'prompt'."
        )
    return None


def _strip_gsm8k_markup(answer: str) -> str:
    """Removes GSM8K's calculator annotations, and turns its final `#### 4` into a sentence."""
    return FINAL_LINE.sub(r"\nThe answer is \1.", CALCULATION.sub("", answer)) if FINAL_LINE.search(answer) else answer


def _columns_to_rows(fields: dict[str, list[str]]) -> list[Row]:
    return [dict(zip(fields, cells, strict=True)) for cells in zip(*fields.values(), strict=True)]


def _translated_rows(table: Table, columns: dict[str, str]) -> list[Row]:
    wanted = ["source", "src_lang", "english", *["target", "tgt_lang"] * ("target" in columns)]
    if missing := [column for column in wanted if column not in columns]:
        raise ValueError(
            f"{table.name} lacks the column {missing[0]!r}. Task data has the columns {', '.join(wanted)}; or, in "
            "English, question and answer, instruction and output, text and summary, messages, or a prompt alone."
        )
    return _columns_to_rows({name: table.texts(columns[name]) for name in (*wanted, "tgt_lang") if name in columns})


def _chat_rows(table: Table, column: str) -> Iterator[Row]:
    """Yields one row per user message, with the earlier messages as its context."""
    for record, place in zip(table.rows, table.places, strict=True):
        try:
            messages = [_message(message) for message in record.get(column) or ()]
            unanswered = bool(messages) and messages[-1]["role"] == "user"
            chat = Context.of(messages[:-1] if unanswered else messages)
            turns = [*chat.turns, *[(messages[-1]["content"], None)] * unanswered]
            if not turns or not all(text is None or text.strip() for turn in turns for text in turn):
                raise ValueError("The chat or one of its messages is empty. Fill it in or remove the row.")
        except (ValueError, AttributeError) as error:
            malformed = f"{column!r} is not a list of messages. Give each message a `role` and a text as `content`."
            cause = error if isinstance(error, ValueError) else malformed
            raise ValueError(f"{table.name}, {place}: {cause}") from None
        for number, (request, answer) in enumerate(turns):
            row = {"request": request.strip(), "context": Context(chat.system, chat.turns[:number]).messages()}
            yield row if answer is None else row | {"english": answer.strip()}


def _message(message: dict[str, Any]) -> dict[str, Any]:
    role = str(message.get("role", message.get("from"))).strip().lower()
    return {"role": SHAREGPT_ROLES.get(role, role), "content": message.get("content", message.get("value"))}
