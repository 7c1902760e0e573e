"""A few seconds of the default recipe on trained backbones. The full runs are `scripts/study_multi30k.py`."""

from transformers import pipeline

from hf_lmtools import Phase, Recipe, WarmStart, read_corpus, train_bridge
from hf_lmtools.metrics.translation import translation_scores
from hf_lmtools.models.xbridge.plain_translation import translate_plainly


def test_a_briefly_trained_bridge_writes_a_language_it_never_saw(shared, tmp_path):
    recipe = Recipe(
        output_dir=str(tmp_path / "out"),
        llm="HuggingFaceTB/SmolLM2-135M-Instruct",
        translator=str(shared / "models/nllb-mini"),
        languages=["de"],
        data=shared / "data/multi30k/train.en",  # English alone: the translator makes the German
        max_sentences=1000,
        validation_sentences=0,
        warm_start=WarmStart(encoder_steps=300, decoder_steps=150),
        stage1=Phase(learning_rate=1e-3, batch_size=8, max_steps=15),
        stage1_decoder=Phase(learning_rate=1e-4, max_steps=8, state_passes=1),
    )
    result = train_bridge(recipe)
    assert len(result.model.config.backbones["llm"]["revision"]) == 40

    text = read_corpus(shared / "data/multi30k/val", ["de", "fr"]).select(range(32))
    answers = pipeline("xbridge", model=recipe.output_dir)(
        text.sources["de"], src_lang="de", tgt_lang="fr", max_new_tokens=40
    )
    # Unrelated captions score about 17.
    assert translation_scores([answer["english_text"] for answer in answers], text.english)["chrf"] > 32
    assert translation_scores([answer["generated_text"] for answer in answers], text.sources["fr"])["chrf"] > 28

    vocabulary = result.processor.translator_vocabulary
    plain = translate_plainly(result.model.translator, vocabulary, text.english, "en", "fr")
    assert translation_scores(plain, text.sources["fr"])["bleu"] > 45
