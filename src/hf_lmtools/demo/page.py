"""Builds the Gradio page. Text from users and models is shown verbatim, and never rendered as Markdown or HTML."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from ..likelihood.scoring import log_likelihood
from ..pipelines.requests import Messages
from ..pipelines.routing import ROUTES
from ..pipelines.xbridge import XBridgePipeline
from ..text.languages import language_name

MAX_SCORED_CHARACTERS = 2000
# A block's colour is indexed by its negative log-likelihood, in whole nats per token.
SHADES = ["green", "green", "lime", "lime", "yellow", "yellow", "orange", "orange", "red"]
CSS = ".verbatim .message .prose, .verbatim .token .text { white-space: pre-wrap }"


def serve(page: gr.Blocks, host: str = "127.0.0.1", port: int | None = None) -> str:
    """Starts the server and returns its address. The page loads nothing from elsewhere, and opens no tunnel."""
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    options: dict[str, Any] = {"theme": theme, "css": CSS, "footer_links": [], "ssr_mode": False, "quiet": True}
    _, address, _ = page.launch(server_name=host, server_port=port, share=False, prevent_thread_lock=True, **options)
    return address


def build_page(bridge: XBridgePipeline | None, scorer: tuple[Any, Any] | None, **generation: Any) -> gr.Blocks:
    """Returns a page with a tab for each model that is given.

    Args:
        bridge: the pipeline for the chat tab.
        scorer: a language model and its tokenizer, for the likelihood tab.
        generation: further options for each call of the pipeline.
    """
    with gr.Blocks(title="hf-lmtools", analytics_enabled=False) as page:
        if bridge is not None:
            with gr.Tab("Bridge"):
                _bridge_tab(bridge, generation)
        if scorer is not None:
            with gr.Tab("Likelihood"):
                _likelihood_tab(*scorer)
    return page


@contextmanager
def _errors_shown() -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # The message may quote the user, and Gradio renders it as HTML.
        raise gr.Error(html.escape(str(error)), print_exception=False) from None


def _bridge_tab(bridge: XBridgePipeline, generation: dict[str, Any]) -> None:
    history = gr.State([])
    with gr.Row():
        verbatim: dict[str, Any] = {"render_markdown": False, "latex_delimiters": [], "elem_classes": "verbatim"}
        panes = [
            gr.Chatbot(label=label, buttons=[], height=380, **verbatim)
            for label in ("Your language", "The English in between")
        ]
    text = gr.Textbox(label="Message", max_lines=12, submit_btn="Send")
    with gr.Row():
        source = gr.Textbox(label="From", placeholder="detected")
        target = gr.Textbox(label="Answer in", placeholder="the same language")
        default = "translate" if bridge.processor.task == "translate" else "answer"
        task = gr.Radio(["answer", "translate"], value=default, label="Task")
        route = gr.Dropdown(["auto", *ROUTES], label="Route")
    status = gr.Textbox(label="Last answer", interactive=False)

    def reply(history: Messages, text: str, source: str, target: str, task: str, route: str) -> Iterator[tuple]:
        request, answer = {"role": "user", "content": text}, {"role": "assistant", "content": "", "english_text": ""}
        options = {"src_lang": source.strip() or None, "tgt_lang": target.strip() or None, "task": task, "route": route}
        shown, warnings = [*history, request, answer], []
        with _errors_shown():
            if not text.strip():
                raise ValueError("The message is empty. Type something first.")
            for piece in bridge.stream([*history, request] if task == "answer" else text, **options, **generation):
                answer["content"] += piece["generated_text"]
                answer["english_text"] += piece["english_text"] or ""
                languages = " to ".join(language_name(piece[side]) for side in ("src_lang", "tgt_lang"))
                note = f"{languages}, by {piece['route']}" + ", cut at the token limit" * piece["truncated"]
                warnings += piece["warnings"]
                chats = _escaped(shown, "content"), _escaped(shown, "english_text")
                yield shown, *chats, "", "\n".join([note, *warnings])

    text.submit(reply, [history, text, source, target, task, route], [history, *panes, text, status])
    for pane in panes:
        pane.clear(lambda: ([], [], []), outputs=[history, *panes])


def _escaped(messages: Messages, field: str) -> Messages:
    """Returns one field of the messages, escaped, because a chat pane renders HTML even with Markdown turned off."""
    return [{"role": each["role"], "content": html.escape(each.get(field) or each["content"])} for each in messages]


def _likelihood_tab(model: Any, tokenizer: Any) -> None:
    text = gr.Textbox(label="Text", max_lines=12, max_length=MAX_SCORED_CHARACTERS, submit_btn="Score")
    size = gr.Number(0, label="Block size", info="0 for the model's own", precision=0, minimum=0)
    blocks = gr.HighlightedText(label="Nats per token, block by block; lower is likelier", elem_classes="verbatim")
    total = gr.Textbox(label="The whole text", interactive=False)

    def score(text: str, block_size: int | None) -> tuple[Any, str]:
        with _errors_shown():
            if len(text) > MAX_SCORED_CHARACTERS:
                raise ValueError(f"The page scores up to {MAX_SCORED_CHARACTERS} characters. Use `eval likelihood`.")
            result = log_likelihood(model, [text], tokenizer, block_size=block_size or None)
        ids, done, parts, colours = list[int](), 0, list[Any](), {}
        for block in result.texts[0].blocks:
            ids += block.ids
            so_far = tokenizer.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may span two blocks.
            best, worst = (-end / len(block.ids) for end in (block.upper, block.lower))
            parts.append((so_far[done:], label := _range(best, worst)))
            done, colours[label] = len(so_far), SHADES[int(min(worst, len(SHADES) - 1))]
        perplexity = _range(result.perplexity_lower, result.perplexity_upper)
        summary = f"{result.num_tokens} tokens, perplexity {perplexity}{' (exact)' * result.exact}"
        return gr.HighlightedText(parts, color_map=colours), "\n".join([summary, *result.warnings])

    text.submit(score, [text, size], [blocks, total])


def _range(low: float | None, high: float | None) -> str:
    return " to ".join(dict.fromkeys((f"{low:.1f}", f"{high:.1f}")))
