"""`hf-lmtools generate`."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from transformers import pipeline

from ..data.files import is_table, read_table, read_text, split_lines
from ..models.xbridge.opening import open_bridge
from ..pipelines.answering import Answer, task_for
from ..pipelines.requests import make_requests
from ..pipelines.routing import Router
from .bridges import add_generation_arguments, generation_options
from .outputs import check_output_file

logger = logging.getLogger(__name__)

TEXT_COLUMNS = ("messages", "text", "source", "prompt", "question")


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
    parser.add_argument("--output", type=str | None, help="a file to write in place of standard output")
    parser.add_argument("--overwrite", action="store_true", help="replaces --output if it exists")
    parser.add_argument("--task", help="translate or answer; by default what the bridge was last trained for")
    parser.add_argument("--route", help="mappings, cascade, direct, or one a side as in cascade/mappings")
    add_generation_arguments(parser)
    parser.add_argument("--stream", action="store_true", help="prints each segment as soon as it is written")
    parser.add_argument(
        "--json", action="store_true", help="prints a JSON object an answer, with its English and route"
    )
    return parser


def run(args: Namespace) -> Iterator[str]:
    if args.output:
        check_output_file(args.output, args.overwrite)
    config, processor = open_bridge(args.model)
    targets = args.tgt_lang.split(",") if args.tgt_lang else None
    if args.stream and len(targets or ()) > 1:
        raise ValueError("A stream has one language. Pass one --tgt_lang, or leave out --stream.")
    translates = task_for(processor, [], args.system_prompt, args.task) == "translate"
    document = args.document or ("file" if translates and len(targets or ()) < 2 and not args.json else "line")
    texts, sources, is_by_line = _read(args, document)
    task = task_for(processor, texts, args.system_prompt, args.task)
    # A bad text or language shows here, before the models load.
    requests = make_requests(
        texts, Router(config, processor, task, args.route), sources, None, targets, args.system_prompt
    )
    routes = dict.fromkeys(
        f"{way.source} -> {way.target} by {way.name}" for each in requests if each.text for way in each.ways
    )
    logger.info("\n".join(routes))

    bridge = pipeline("xbridge", model=args.model, processor=processor)
    options = {"task": task, "route": args.route, **generation_options(args)}
    sources = [request.source for request in requests]
    if args.stream:
        pieces = _streamed(bridge, texts, sources, args.json, {"tgt_lang": args.tgt_lang, **options})
    else:
        rows = bridge(texts, src_lang=sources, tgt_langs=targets, progress=bool(args.input), **options)
        pieces = _formatted(texts, rows if targets else [[answer] for answer in rows], args.json, is_by_line)
    if args.output:
        Path(args.output).write_bytes("".join(pieces).encode())
    else:
        yield from pieces


def _read(args: Namespace, document: str) -> tuple[list[Any], Any, bool]:
    """The texts, their languages, and whether they are the lines of a file."""
    if args.texts:
        if args.input:
            raise ValueError("Pass either texts or --input, not both.")
        return args.texts, args.src_lang, False
    if args.input and is_table(args.input):
        table = read_table(args.input, lambda name: name.lower() in TEXT_COLUMNS, header="text")
        columns = {column.lower(): column for column in table.columns}
        if (name := next((name for name in TEXT_COLUMNS if name in columns), None)) is None:
            raise ValueError(f"{args.input} has no column to answer. Name it one of {', '.join(TEXT_COLUMNS)}.")
        texts = (
            [row.get(columns[name]) for row in table.rows] if name == "messages" else table.texts(columns[name], True)
        )
        stated = table.texts(columns["src_lang"], True, True) if "src_lang" in columns else [""] * len(texts)
        return texts, [tag or args.src_lang for tag in stated], True
    text = read_text(Path(args.input) if args.input else None)
    if document == "line":
        return split_lines(text), args.src_lang, True
    return ["\n".join(split_lines(text, keep_indentation=True))], args.src_lang, False


def _formatted(texts: list[Any], rows: list[list[Answer]], as_json: bool, is_by_line: bool) -> Iterator[str]:
    if cut := sum(any(answer["truncated"] for answer in row) for row in rows):
        logger.warning("%d of %d answers were cut at a token limit. --json shows which.", cut, len(rows))
    for text, row in zip(texts, rows, strict=True):
        written = [answer["generated_text"] for answer in row]
        if as_json:
            yield from (json.dumps({"text": text, **answer}, ensure_ascii=False) + "\n" for answer in row)
        elif is_by_line:  # line n of the output answers line n of the input, with a column a language
            yield "\t".join(" ".join(each.split()) for each in written if text) + "\n"
        else:
            yield ("\n\n" if any("\n" in each for each in written) else "\t").join(written) + "\n"


def _streamed(
    bridge: Any, texts: list[Any], sources: list[str], as_json: bool, options: dict[str, Any]
) -> Iterator[str]:
    for text, source in zip(texts, sources, strict=True):
        for piece in bridge.stream(text, src_lang=source, **options):
            yield json.dumps(piece, ensure_ascii=False) + "\n" if as_json else piece["generated_text"]
            if piece["truncated"]:
                logger.warning("\nThe answer was cut at a token limit.")
        yield "" if as_json else "\n"
