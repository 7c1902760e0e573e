"""`hf-lmtools demo`: serves a Gradio page for chatting through a bridge and scoring texts."""

import importlib.util
from collections.abc import Iterator

from jsonargparse import ArgumentParser, Namespace

from ..models.xbridge.backbones import SUB_CONFIGS
from ..pipelines.loading import open_bridge
from .flags import refuse_unused
from .loading import PIPELINE_FLAGS, add_bridge_arguments, chosen_device, generation_options, load_bridge, load_scorer

BRIDGE_FLAGS = (*SUB_CONFIGS, *PIPELINE_FLAGS, "check_weights", "generation", "decoder")


def parser() -> ArgumentParser:
    parser = ArgumentParser(description="Serve a web page to chat through a bridge and to see a text's likelihood.")
    parser.add_argument("--model", type=str | None, help="Chat through the bridge with this model id or folder.")
    parser.add_argument("--lm", type=str | None, help="Score with this causal or diffusion LM, not the bridge's LLM.")
    parser.add_argument("--host", default="127.0.0.1", help="Listen here. Anyone who can reach it can use the models.")
    parser.add_argument("--port", type=int | None, help="Listen on this port instead of the first free one from 7860.")
    add_bridge_arguments(parser)
    return parser


def run(args: Namespace) -> Iterator[str]:
    if not (args.model or args.lm):
        raise ValueError("Pass a bridge as --model, a language model as --lm, or both.")
    refuse_unused(args, dict.fromkeys(BRIDGE_FLAGS, not args.model and "it is for a bridge, and there is no --model"))
    if importlib.util.find_spec("gradio") is None:
        raise ValueError("The demo needs Gradio. Install the extra hf-lmtools[demo].")
    from ..demo.page import build_page, serve

    bridge = load_bridge(args, open_bridge(args.model, args.revision)[1]) if args.model else None
    if args.lm or bridge is None:
        scorer = load_scorer(args, args.lm, chosen_device(args))
    else:
        scorer = bridge.model.llm, bridge.processor.tokenizer
    page = build_page(bridge, scorer, **generation_options(args))
    yield serve(page, args.host, args.port) + "\n"
    page.block_thread()
