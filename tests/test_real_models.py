"""A few seconds on trained models. The full runs are the studies in `scripts/`."""

import re

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, pipeline

from hf_lmtools import Phase, Recipe, WarmStart, log_likelihood, read_corpus, tokenizer_for, train_bridge
from hf_lmtools.metrics.translation import bleu, chrf
from hf_lmtools.pipelines.engines import translate_plainly
from tests.likelihood.helpers import plain_score
from tests.pipelines.helpers import assert_all_survives


@pytest.fixture(scope="module")
def bridge(shared, tmp_path_factory):
    recipe = Recipe(
        output_dir=str(tmp_path_factory.mktemp("bridge")),
        llm="HuggingFaceTB/SmolLM2-135M-Instruct",
        translator=str(shared / "models/nllb-mini"),
        languages=["de"],
        data=shared / "data/multi30k/train.en",  # English alone: the translator makes the German
        max_sentences=1000,
        validation_sentences=0,
        route_rows=0,
        warm_start=WarmStart(encoder_steps=300, decoder_steps=150),
        stage1=Phase(learning_rate=1e-3, batch_size=8, max_steps=15),
        stage1_decoder=Phase(learning_rate=1e-4, max_steps=8, state_passes=1),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        train_bridge(recipe)
    return pipeline("xbridge", model=recipe.output_dir)


@pytest.mark.slow
def test_a_briefly_trained_bridge_writes_a_language_it_never_saw(bridge, shared):
    assert len(bridge.model.config.backbones["llm"]["revision"]) == 40
    text = read_corpus(shared / "data/multi30k/val", ["de", "fr"]).select(range(32))
    answers = bridge(text.sources["de"], src_lang="de", tgt_lang="fr", route="mappings", max_new_tokens=40)
    # Unrelated captions score about 17.
    assert chrf([answer["english_text"] for answer in answers], text.english, "en").value > 32
    assert chrf([answer["generated_text"] for answer in answers], text.sources["fr"], "en").value > 28

    plain = translate_plainly(bridge.model, bridge.processor, text.english, "en", "fr")
    assert bleu(plain, text.sources["fr"], "en").value > 45


@pytest.mark.slow
@pytest.mark.parametrize("route", [None, "mappings"])
def test_what_users_type_comes_back_whole(bridge, route):
    assert_all_survives(bridge, route=route)
    (answer,) = bridge("Eine Frau singt. Zwei Hunde spielen im Schnee.", tgt_lang="English", route=route)
    assert re.search(r"(?i)woman.*\. .*dogs.*snow", answer["generated_text"])


@pytest.mark.parametrize("steps", [None, 3])
def test_distilberts_likelihood_equals_brute_force(steps):
    """In fp64: in fp32 the network's own rounding, which varies with the batch, comes to some 4e-6."""
    name, text = "distilbert/distilbert-base-uncased", "A dog runs in the park."
    model, tokenizer = (
        AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float64),
        AutoTokenizer.from_pretrained(name),
    )
    *ids, end = tokenizer(text)["input_ids"]
    expected = plain_score(model, ids, [(1, 5), (5, 8)], tokenizer.mask_token_id, steps, after=[end])
    result = log_likelihood(model, ["Yes", text], block_size=4, steps=steps).texts[1]
    assert [result.lower, result.elbo] == pytest.approx(expected, abs=1e-9)


def test_an_llms_likelihood_is_its_own_loss():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "A dog runs in the park."
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text)["input_ids"]]])
    assert log_likelihood(model, text).perplexity_upper == pytest.approx(
        model(ids, labels=ids).loss.exp().item(), rel=1e-4
    )


def test_a_reused_tokenizer_keeps_its_start_token_when_saved(tmp_path):
    tokenizer_for("causal", name="HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer("A dog")["input_ids"][0] == tokenizer.bos_token_id and tokenizer.padding_side == "left"
