"""`hf-lmtools generate`: answers or translates texts from arguments, a file or standard input."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from .flags import refuse_unused
from .loading import add_bridge_arguments, generation_options, load_bridge
from .outputs import as_json, check_output_file, write_output_file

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
    """Warnings from language detection."""
    answers: list[Answer] = field(default_factory=list)
    """One answer per target language."""


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Answer texts with a bridge, or translate them if it has had only stage 1.")
    parser.add_argument("texts", nargs="*", help="Process these texts instead of --input or standard input.")
    parser.add_argument("--model", type=str, required=True, help="Use the bridge with this model id or folder.")
    parser.add_argument("--src_lang", help="Set the language of the texts instead of detecting it.")
    parser.add_argument("--tgt_lang", help="Answer in this language, or several such as fr,cs, not the text's own.")
    parser.add_argument("--input", type=str | None, help="Read a UTF-8 file, or a table's `text` or `messages` column.")
    parser.add_argument(
        "--document",
        choices=["line", "file"],
        help="Take each line, or the whole file, as one text. The default is `file` to translate into one language.",
    )
    parser.add_argument("--output", type=str | None, help="Write a text, .csv, .tsv, .json or .jsonl file, not stdout.")
    parser.add_argument("--overwrite", action="store_true", help="Replace --output if it exists.")
    parser.add_argument("--task", help="Choose translate or answer. The default is the bridge's last trained task.")
    parser.add_argument("--route", help="Force mappings, cascade or direct, or one per side as in cascade/mappings.")
    add_bridge_arguments(parser)
    parser.add_argument("--stream", action="store_true", help="Print each segment as soon as it is generated.")
    parser.add_argument("--json", action="store_true", help="Print each answer as JSON, with its English and route.")
    return parser


def run(args: Namespace) -> Iterator[str]:
    output_format = format_for(args.output, args.json)
    _check_flags(args, output_format)
    config, processor = open_bridge(args.model, args.revision)
    translates = task_for(processor, [], args.system_prompt, args.task) == "translate"
    reads_whole_file = translates and len(_languages(args.tgt_lang)) < 2 and output_format == TEXT
    items, line_per_row = _read(args, args.document or ("file" if reads_whole_file else "line"))
    if args.stream and any(len(item.targets) > 1 for item in items):
        raise ValueError("--stream supports only one target language. Pass one --tgt_lang, or leave out --stream.")
    task = task_for(processor, [item.text for item in items], args.system_prompt, args.task)
    _resolve_languages(items, Router(config, processor, task, args.route), args.system_prompt)

    options = {"task": task, "route": args.route, **generation_options(args)}
    bridge = load_bridge(args, processor)
    if args.stream:
        pieces = _stream(bridge, items, output_format, options)
    else:
        _answer(bridge, items, bool(args.input), options)
        if output_format == TEXT:
            pieces = as_text([item.answers for item in items], line_per_row)
        else:
            pieces = as_records([record for item in items for record in _records(item, args.json)], output_format)
    if args.output:
        write_output_file(args.output, "".join(pieces), args.overwrite)
    else:
        yield from pieces


def _records(item: Item, json_flag: bool) -> list[Record]:
    """Returns one record per answer. With `--json` the request is always under `text`, whatever its column's name."""
    return [record_of(({"text": item.text} if json_flag else {}) | item.columns, answer) for answer in item.answers]


def _check_flags(args: Namespace, output_format: str) -> None:
    if args.texts and args.input:
        raise ValueError("Pass either texts or --input, not both.")
    if args.stream and output_format not in (TEXT, JSON_LINES):
        raise ValueError(f"A stream cannot be written to a {output_format} file. Leave out --stream.")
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
    """Returns the items to answer, and whether plain-text output must keep each item on one line."""
    if args.input and is_table(args.input, _holds_texts):
        return _read_table(args), True
    if not (texts := args.texts):
        content = read_text(Path(args.input) if args.input else None)
        texts = split_lines(content) if document == "line" else [content.removesuffix("\n")]
    items = [Item(text, args.src_lang, _languages(args.tgt_lang), {"text": text}) for text in texts]
    return items, not args.texts and document == "line"


def _read_table(args: Namespace) -> list[Item]:
    """Reads one item per row. A row's own `src_lang` and `tgt_lang` take precedence over the flags."""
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


def _by_targets(items: list[Item]) -> dict[tuple[str, ...], list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[item.targets].append(item)
    return groups


def _resolve_languages(items: list[Item], router: Router, system_prompt: str | None) -> None:
    """Fills in each item's source language and logs the routes. Bad input fails here, before any weights load."""
    routes: dict[str, None] = {}
    for targets, group in _by_targets(items).items():
        texts, sources = [item.text for item in group], [item.source for item in group]
        requests = make_requests(texts, router, sources, None, targets or None, system_prompt)  # type: ignore[arg-type]
        for item, request in zip(group, requests, strict=True):
            item.source, item.warnings = request.source, request.warnings
            routes |= {f"{plan.source} -> {plan.target} by {plan.name}": None for plan in request.plans if request.text}
    logger.info("\n".join(routes))


def _log(warnings: list[str]) -> None:
    for warning in warnings[:MAX_LOGGED_WARNINGS]:
        logger.warning(warning)
    if len(warnings) > MAX_LOGGED_WARNINGS:
        logger.warning("There are %d more warnings. --json shows them all.", len(warnings) - MAX_LOGGED_WARNINGS)


def _answer(bridge: Any, items: list[Item], progress: bool, options: dict[str, Any]) -> None:
    """Fills in each item's answers and logs their warnings."""
    for targets, group in _by_targets(items).items():
        texts, sources = [item.text for item in group], [item.source for item in group]
        results = bridge(texts, src_lang=sources, tgt_langs=targets or None, progress=progress, **options)
        for item, result in zip(group, results, strict=True):
            item.answers = result if targets else [result]
            for answer in item.answers:
                answer["warnings"][:0] = item.warnings
    _log([warning for item in items for answer in item.answers for warning in answer["warnings"]])
    if truncated := sum(any(answer["truncated"] for answer in item.answers) for item in items):
        logger.warning("%d of %d answers were truncated at a token limit. --json shows which.", truncated, len(items))


def _stream(bridge: Any, items: list[Item], output_format: str, options: dict[str, Any]) -> Iterator[str]:
    for item in items:
        others = {name: cell for name, cell in item.columns.items() if not _holds_texts(name)}
        for piece in bridge.stream(item.text, src_lang=item.source, tgt_lang=next(iter(item.targets), None), **options):
            piece["warnings"], item.warnings = [*item.warnings, *piece["warnings"]], ()
            yield piece["generated_text"] if output_format == TEXT else as_json(record_of(others, piece)) + "\n"
            _log(piece["warnings"])
            if piece["truncated"]:
                logger.warning("\nThe answer was truncated at a token limit.")
        yield "\n" if output_format == TEXT else ""
