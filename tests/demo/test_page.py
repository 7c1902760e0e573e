import re
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from hf_lmtools import log_likelihood
from hf_lmtools.demo.page import build_page, serve
from tests.pipelines.helpers import pipeline_of

MARKUP = "<img id=typed src=typed.png> **Hund** $$x$$"
SHORT = {"max_new_tokens": 4, "decoder_kwargs": {"max_new_tokens": 6}}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def bridge(backbones):
    return pipeline_of(*backbones.bridge())


@pytest.fixture(scope="module")
def tab(bridge):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    page = build_page(bridge, (bridge.model.llm, bridge.processor.tokenizer), **SHORT)
    address, elsewhere = serve(page), []
    assert urlsplit(address).hostname == "127.0.0.1"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        tab.route(
            lambda url: not url.startswith(address), lambda route: elsewhere.append(route.request.url) or route.abort()
        )
        expect.set_options(timeout=60_000)
        tab.goto(address, timeout=120_000)
        yield tab
    page.close()
    assert not elsewhere


def send(tab, label, text):
    box = tab.get_by_role("textbox", name=re.compile(f"^{label}"))
    box.fill(text)
    box.press("Enter")


def test_a_chat_shows_both_languages_as_text(tab, bridge):
    tab.get_by_label("From").fill("German")
    tab.get_by_label("answer", exact=True).check()
    send(tab, "Message", MARKUP)
    expect(tab.get_by_label("Last answer")).to_have_value(re.compile("German to German, by cascade, cut"))
    (answer,) = bridge(MARKUP, src_lang="de", task="answer", **SHORT)
    expect(tab.get_by_test_id("bot")).to_have_text([answer["generated_text"], answer["english_text"]])
    expect(tab.get_by_test_id("user")).to_have_text([MARKUP] * 2)
    assert not tab.locator("#typed").count()


def test_a_mistake_is_shown_as_text_and_keeps_the_message(tab):
    tab.get_by_label("From").fill("<b id=typed>xx</b>")
    send(tab, "Message", "Ja")
    expect(tab.get_by_text("Unknown language '<b id=typed>xx</b>'").first).to_be_visible()
    expect(tab.get_by_role("textbox", name="Message")).to_have_value("Ja")


def test_a_likelihood_is_shown_block_by_block(tab, bridge):
    text = f"{MARKUP} 犬"
    result = log_likelihood(bridge.model.llm, [text], bridge.processor.tokenizer)
    tab.get_by_role("tab", name="Likelihood").click()
    send(tab, "Text", text)
    expect(tab.get_by_label("The whole text")).to_have_value(re.compile(f"perplexity {result.perplexity_upper:.1f} "))
    assert "".join(tab.locator(".verbatim .token .text").all_text_contents()) == text
    assert not tab.locator("#typed").count()
