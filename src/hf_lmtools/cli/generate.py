"""`hf-lmtools generate`."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from transformers import AutoConfig, pipeline

from ..data.files import decode, read_lines, split_lines
from ..models.xbridge.configuration_xbridge import XBridgeConfig
from ..models.xbridge.languages import ENGLISH, is_english
from ..models.xbridge.processing_xbridge import XBridgeProcessor
from ..pipelines.answering import DEFAULT_BATCH_SIZE

logger = logging.getLogger(__name__)


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Answers texts through a bridge; one with only stage 1 translates them.")
    parser.add_argument("texts", nargs="*", help="the texts; by default each line of --input or of standard input")
    parser.add_argument("--model", type=str, required=True, help="the bridge: a folder or a model id")
    parser.add_argument("--src_lang", required=True, help="the texts' language")
    parser.add_argument("--tgt_lang", help="the answers' language, or several as fr,cs; by default that of the texts")
    parser.add_argument("--input", type=str | None, help="a UTF-8 file with one text a line")
    parser.add_argument("--max_new_tokens", type=int | None, help="the longest English answer")
    parser.add_argument("--num_beams", type=int | None, help="the LLM's beams")
    parser.add_argument("--generation", type=dict[str, Any], default={}, help="further settings for the LLM")
    parser.add_argument("--decoder", type=dict[str, Any], default={}, help="settings for the decoder")
    parser.add_argument("--batch_size", type=int, default=DEFAULT_BATCH_SIZE, help="texts at a time")
    parser.add_argument("--json", action="store_true", help="prints a JSON object an answer, with its English too")
    return parser


def run(args: Namespace) -> str:
    if args.texts and args.input:
        raise ValueError("Pass either texts or --input, not both.")
    if args.input:
        lines = read_lines(Path(args.input))
    else:
        lines = args.texts or split_lines(decode(sys.stdin.buffer.read(), "Standard input"))
    texts = args.texts or [line for line in lines if line]
    if not isinstance(AutoConfig.from_pretrained(args.model), XBridgeConfig):
        raise ValueError(f"{args.model} is no bridge. Pass the output_dir of `hf-lmtools train xbridge`.")
    processor = XBridgeProcessor.from_pretrained(args.model)
    languages = args.tgt_lang.split(",") if args.tgt_lang else [args.src_lang if processor.use_decoder else ENGLISH]
    # A bad text or language shows here, before the models load.
    processor(texts, args.src_lang, tgt_langs=[tag for tag in languages if not is_english(tag)] or None)

    settings = {"max_new_tokens": args.max_new_tokens, "num_beams": args.num_beams, **args.generation}
    answers = pipeline("xbridge", model=args.model, processor=processor, batch_size=args.batch_size)(
        texts,
        src_lang=args.src_lang,
        tgt_langs=languages,
        progress=len(texts) > args.batch_size,
        decoder_kwargs=args.decoder,
        **settings,
    )
    if cut := sum(any(answer["truncated"] for answer in row) for row in answers):
        logger.warning("%d of %d answers were cut at a token limit. --json shows which.", cut, len(answers))
    if args.json:
        records = ({"text": text, **answer} for text, row in zip(texts, answers, strict=True) for answer in row)
        return "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    # Line n of the output answers line n of the input, with a column a language.
    rows = ("\t".join(" ".join(answer["generated_text"].split()) for answer in row) for row in answers)
    return "\n".join(next(rows) if line else "" for line in lines)
