"""`hf-lmtools generate`."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from ..data.files import read_text, split_lines
from ..data.tables import column_key, is_table, read_table
from ..pipelines.answering import Answer, task_for
from ..pipelines.loading import open_bridge
from ..pipelines.requests import make_requests
from ..pipelines.routing import Router
from .answer_formats import JSON_LINES, TEXT, Record, as_records, as_text, format_for, record_of
from .bridges import add_generation_arguments, generation_options
from .flags import refuse_unused
from .loading import add_backbone_arguments, add_loading_arguments, load_bridge
from .outputs import check_output_file, write_output_file

logger = logging.getLogger(__name__)

MAX_LOGGED_WARNINGS = 20
TEXT_COLUMNS = ("messages", "text", "source", "prompt", "question")


@dataclass
class Item:
    """One text or chat to answer, with the columns that it came with."""

    text: Any
    source: str | None
    targets: tuple[str, ...]
    columns: Record
    warnings: Sequence[str] = ()
    """Any doubt about its detected language."""


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Answers texts through a bridge; one with only stage 1 translates them.")
    parser.add_argument("texts", nargs="*", help="the texts; by default --input or standard input")
    parser.add_argument("--model", type=str, required=True, help="the bridge: a folder or a model id")
    parser.add_argument("--src_lang", help="the texts' language; by default it is detected")
    parser.add_argument("--tgt_lang", help="the answers' language, or several as fr,cs; by default that of the texts")
    parser.add_argument("--input", type=str | None, help="a UTF-8 text file, or a table with a text or messages column")
    parser.add_argument(
        "--document",
        choices=["line", "file"],
        help="what one text is in a text file; by default the file to translate into one language, else a line",
    )
    parser.add_argument(
        "--output", type=str | None, help="a text, .csv, .tsv or .jsonl file to write in place of stdout"
    )
    parser.add_argument("--overwrite", action="store_true", help="replaces --output if it exists")
    parser.add_argument("--task", help="translate or answer; by default what the bridge was last trained for")
    parser.add_argument("--route", help="mappings, cascade, direct, or one a side as in cascade/mappings")
    add_backbone_arguments(parser)
    add_loading_arguments(parser)
    add_generation_arguments(parser)
    parser.add_argument("--stream", action="store_true", help="prints each segment as soon as it is written")
    parser.add_argument(
        "--json", action="store_true", help="prints a JSON object an answer, with its English and route"
    )
    return parser


def run(args: Namespace) -> Iterator[str]:
    kind = format_for(args.output, args.json)
    _check_flags(args, kind)
    config, processor = open_bridge(args.model, args.revision)
    translates = task_for(processor, [], args.system_prompt, args.task) == "translate"
    is_whole = translates and len(_languages(args.tgt_lang)) < 2 and kind == TEXT
    items, is_by_line = _read(args, args.document or ("file" if is_whole else "line"))
    if args.stream and any(len(item.targets) > 1 for item in items):
        raise ValueError("A stream has one language. Pass one --tgt_lang, or leave out --stream.")
    task = task_for(processor, [item.text for item in items], args.system_prompt, args.task)
    _settle_languages(items, Router(config, processor, task, args.route), args.system_prompt)

    options = {"task": task, "route": args.route, **generation_options(args)}
    bridge = load_bridge(args, processor)
    if args.stream:
        pieces = _streamed(bridge, items, kind, options)
    elif kind == TEXT:
        pieces = as_text(_answered(bridge, items, bool(args.input), options), is_by_line)
    else:
        rows = zip(items, _answered(bridge, items, bool(args.input), options), strict=True)
        # `--json` always has the request as `text`, whatever its column was called.
        records = [
            record_of(({"text": item.text} if args.json else {}) | item.columns, answer)
            for item, row in rows
            for answer in row
        ]
        pieces = as_records(records, kind)
    if args.output:
        write_output_file(args.output, "".join(pieces), args.overwrite)
    else:
        yield from pieces


def _check_flags(args: Namespace, kind: str) -> None:
    if args.texts and args.input:
        raise ValueError("Pass either texts or --input, not both.")
    if args.stream and kind not in (TEXT, JSON_LINES):
        raise ValueError(f"A stream cannot be written to a {kind} file. Leave out --stream.")
    reads_no_text_file = args.texts or (args.input and is_table(args.input, _holds_texts))
    unused = {"overwrite": not args.output and "there is no --output"}
    refuse_unused(args, unused | {"document": reads_no_text_file and "no text file is read"})
    if args.output:
        check_output_file(args.output, args.overwrite)


def _holds_texts(column: str) -> bool:
    return column_key(column) in TEXT_COLUMNS


def _languages(listed: str | None) -> tuple[str, ...]:
    return tuple(listed.split(",")) if listed else ()


def _read(args: Namespace, document: str) -> tuple[list[Item], bool]:
    """Returns what is to be answered, and whether plain output gives each answer one line."""
    if args.input and is_table(args.input, _holds_texts):
        return _read_table(args), True
    if not (texts := args.texts):
        content = read_text(Path(args.input) if args.input else None)
        texts = split_lines(content) if document == "line" else [content.removesuffix("\n")]
    items = [Item(text, args.src_lang, _languages(args.tgt_lang), {"text": text}) for text in texts]
    return items, not args.texts and document == "line"


def _read_table(args: Namespace) -> list[Item]:
    """A row's own `src_lang` and `tgt_lang` go before the flags."""
    table = read_table(args.input, _holds_texts, header="text", exact=True)
    columns = {column_key(column): column for column in table.columns}
    if (name := next((name for name in TEXT_COLUMNS if name in columns), None)) is None:
        raise ValueError(f"{args.input} has no column to answer. Name it one of {', '.join(TEXT_COLUMNS)}.")
    texts = [row.get(columns[name]) for row in table.rows] if name == "messages" else table.texts(columns[name], True)
    sources, targets = (table.texts(columns.get(each, each), True, True) for each in ("src_lang", "tgt_lang"))
    return [
        Item(text, source or args.src_lang, _languages(target or args.tgt_lang), row)
        for text, source, target, row in zip(texts, sources, targets, table.rows, strict=True)
    ]


def _by_targets(items: list[Item]) -> dict[tuple[str, ...], list[int]]:
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[item.targets].append(index)
    return groups


def _settle_languages(items: list[Item], router: Router, system_prompt: str | None) -> None:
    """Fills in each item's source, and logs the routes. A bad text or language shows here, before models load."""
    routes: dict[str, None] = {}
    for targets, indices in _by_targets(items).items():
        texts, sources = [items[index].text for index in indices], [items[index].source for index in indices]
        requests = make_requests(texts, router, sources, None, targets or None, system_prompt)  # type: ignore[arg-type]
        for index, request in zip(indices, requests, strict=True):
            items[index].source, items[index].warnings = request.source, request.warnings
            routes |= {f"{way.source} -> {way.target} by {way.name}": None for way in request.ways if request.text}
    logger.info("\n".join(routes))


def _log(warnings: list[str]) -> None:
    for warning in warnings[:MAX_LOGGED_WARNINGS]:
        logger.warning(warning)
    if len(warnings) > MAX_LOGGED_WARNINGS:
        logger.warning("There are %d more warnings. --json shows them all.", len(warnings) - MAX_LOGGED_WARNINGS)


def _answered(bridge: Any, items: list[Item], progress: bool, options: dict[str, Any]) -> list[list[Answer]]:
    rows: list[list[Answer]] = [[] for _ in items]
    for targets, indices in _by_targets(items).items():
        texts, sources = [items[index].text for index in indices], [items[index].source for index in indices]
        answers = bridge(texts, src_lang=sources, tgt_langs=targets or None, progress=progress, **options)
        for index, answer in zip(indices, answers, strict=True):
            rows[index] = answer if targets else [answer]
            for each in rows[index]:
                each["warnings"][:0] = items[index].warnings
    _log([warning for row in rows for answer in row for warning in answer["warnings"]])
    if cut := sum(any(answer["truncated"] for answer in row) for row in rows):
        logger.warning("%d of %d answers were cut at a token limit. --json shows which.", cut, len(rows))
    return rows


def _streamed(bridge: Any, items: list[Item], kind: str, options: dict[str, Any]) -> Iterator[str]:
    for item in items:
        others = {name: cell for name, cell in item.columns.items() if not _holds_texts(name)}
        for piece in bridge.stream(item.text, src_lang=item.source, tgt_lang=next(iter(item.targets), None), **options):
            piece["warnings"], item.warnings = [*item.warnings, *piece["warnings"]], ()
            yield from [piece["generated_text"]] if kind == TEXT else as_records([record_of(others, piece)], kind)
            _log(piece["warnings"])
            if piece["truncated"]:
                logger.warning("\nThe answer was cut at a token limit.")
        yield "\n" if kind == TEXT else ""
