from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, GenerationConfig

from tests import reference
from tests.tiny import FRENCH, GERMAN, LLMS, TRANSLATORS, batch_of, no_cache_left_behind

TEXTS = GERMAN[:3]
SHORT = {"max_new_tokens": 6, "decoder_kwargs": {"max_new_tokens": 8}}


def generate(model, processor, texts=TEXTS, languages=("fr",), **settings):
    inputs = processor(texts, "de", tgt_langs=list(languages))
    return model.generate(**inputs, return_dict_in_generate=True, **SHORT | settings)


def texts_of(processor, output):
    return processor.batch_decode(output.sequences, skip_special_tokens=True)


def early_end(model, processor):
    """Returns a token that ends some rows sooner than others, which a random LLM would not do by itself."""
    rows = generate(model, processor).english_sequences.tolist()
    return max(rows[0] + rows[1], key=lambda token: len({[*row, token].index(token) for row in rows}))


@pytest.mark.parametrize(
    "setup", [*({"llm": llm} for llm in LLMS), *({"translator": name} for name in TRANSLATORS[1:])], ids=str
)
def test_a_batch_gives_what_its_rows_give_alone(backbones, executor, setup):
    model, processor = backbones.bridge(**setup)
    settings = {"eos_token_id": early_end(model, processor), "decoder_kwargs": {}}
    together = generate(model, processor, languages=["fr", "de"], **settings)
    alone = [generate(model, processor, [text], [language], **settings) for text in TEXTS for language in ("fr", "de")]
    assert texts_of(processor, together) == [texts_of(processor, output)[0] for output in alone]
    for row, output in enumerate(alone[::2]):
        assert (
            together.english_sequences[row][together.english_mask[row]].tolist() == output.english_sequences[0].tolist()
        )


@pytest.mark.parametrize("llm", ["llama", "gpt2", "gemma3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"cache_implementation": "static"},
    ],
    ids=str,
)
def test_kept_states_equal_teacher_forced_ones(backbones, executor, llm, settings):
    model, processor = backbones.bridge(llm=llm)
    output = generate(model, processor, eos_token_id=early_end(model, processor), **settings)
    texts = [text for text in TEXTS for _ in range(settings.get("num_return_sequences", 1))]
    batch = {**processor(texts, "de"), "labels": output.english_sequences.masked_fill(~output.english_mask, -100)}
    _, expected, _ = reference.llm_pass(model, batch)
    assert_close(output.llm_states[output.english_mask], torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert len(output.sequences) == len(texts)


@pytest.mark.parametrize("setup", [{}, {"llm": "gpt2"}, {"translator": "mbart"}, {"translator": "t5"}], ids=str)
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_the_cpu_fast_paths_change_no_token(backbones, monkeypatch, setup, settings):
    """The fast paths are blocked weights and a prefill in groups."""
    model, processor = backbones.bridge(**setup)
    model.add_llm_lora(r=2, init_lora_weights=False, target_modules=r".*(q_proj|c_fc)")
    settings, outputs = settings | {"eos_token_id": early_end(model, processor)}, []
    for is_on in (False, True):
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_on)
        monkeypatch.setattr("hf_lmtools.runtime.onednn.MIN_WEIGHTS", 0)
        monkeypatch.setattr("hf_lmtools.runtime.xbridge_decoding.MIN_GROUP_OVER_SHARED", 0)
        monkeypatch.setattr("hf_lmtools.runtime.xbridge_decoding.CPU_GROUP_TOKENS", 1 if is_on else 10**4)
        torch.manual_seed(0)
        outputs.append(dict(generate(model, processor, languages=["fr", "de"], **settings)))
    assert_close(*outputs, atol=1e-4, rtol=1e-4)


def test_caches_are_freed_without_the_collector(backbones):
    with no_cache_left_behind():
        generate(*backbones.bridge())


def test_cached_generation_equals_rerunning_the_whole_prefix(backbones):
    """A cache under the wrong argument name is dropped, and each step then sees one token."""
    model, processor = backbones.bridge()
    output = generate(model, processor)
    logits, _, answers = reference.llm_pass(model, {**processor(TEXTS, "de"), "labels": output.english_sequences})
    assert torch.equal(torch.cat(logits).argmax(-1), torch.cat(answers))
    for name in ("cache", "past_key_values"):
        cache = DynamicCache(config=model.llm.config)
        assert torch.equal(generate(model, processor, **{name: cache}).sequences, output.sequences)
        assert cache.get_seq_length() > 0


@pytest.mark.parametrize("translator", TRANSLATORS)
def test_greedy_decoding_follows_the_training_loss(backbones, translator):
    """Each generated id must be the likeliest one under the logits that training uses."""
    model, processor = backbones.bridge(translator)
    output = generate(model, processor, TEXTS[:1])
    memory = model.map_states(output.llm_states, output.english_sequences)
    marker = processor(TEXTS[:1], "de", "fr")["tgt_lang_ids"][:, 0]
    start = 1 if model.translator.config.model_type == "t5" else 2
    if start == 1:
        memory = torch.cat([model.translator.encoder(marker).last_hidden_state, memory], dim=1)
    else:
        assert output.sequences[0, :2].tolist() == [2, int(marker)]
    decoder = reference.translator_with_trained_cross_attention(model)
    logits = decoder(encoder_outputs=(memory,), decoder_input_ids=output.sequences).logits
    assert torch.equal(logits[0, start - 1 : -2].argmax(-1), output.sequences[0, start:-1])


def test_several_languages_cost_one_llm_pass_and_one_decoder_pass(backbones):
    model, processor = backbones.bridge()
    llm_rows, decoder_rows = [], []
    model.llm.lm_head.register_forward_hook(lambda module, args, output: llm_rows.append(len(output)))
    model.translator.lm_head.register_forward_hook(lambda module, args, output: decoder_rows.append(len(output)))
    generate(model, processor, languages=["fr", "cs", "de"])
    assert llm_rows == [3] * 6
    assert decoder_rows == [9] * 8


def test_settings_reach_the_llm_and_the_decoder(backbones):
    model, processor = backbones.bridge()
    plain = generate(model, processor)
    for settings in ({"do_sample": True, "temperature": 5.0}, {"num_beams": 3, "no_repeat_ngram_size": 1}):
        sampled = generate(model, processor, decoder_kwargs={"max_new_tokens": 8, **settings})
        assert torch.equal(sampled.english_sequences, plain.english_sequences)
        assert not torch.equal(sampled.sequences, plain.sequences)
    assert len(generate(model, processor, decoder_kwargs={"num_beams": 2}).sequences) == len(TEXTS)

    inputs = processor(TEXTS, "de")
    model.generation_config.max_new_tokens = 2
    assert model.generate(**inputs, return_dict_in_generate=True).english_sequences.shape[1] == 2
    config = GenerationConfig(max_new_tokens=3, return_dict_in_generate=True)
    assert model.generate(**inputs, generation_config=config).english_sequences.shape[1] == 3


def test_the_llms_own_sampling_defaults_are_not_inherited(backbones):
    model, processor = backbones.bridge()
    greedy = generate(model, processor).english_sequences
    model.llm.generation_config.update(do_sample=True, temperature=9.0, repetition_penalty=3.0)
    assert torch.equal(generate(model, processor).english_sequences, greedy)


def test_cut_answers_are_marked_and_the_context_is_never_overrun(backbones):
    model, processor = backbones.bridge(llm="gpt2")
    first = int(generate(model, processor).english_sequences[0, 0])
    one_token = generate(model, processor, TEXTS[:1], eos_token_id=first)
    assert one_token.english_sequences.shape == (1, 1) and one_token.truncated.tolist() == [False]
    endless = generate(model, processor, TEXTS[:1], max_new_tokens=9999, suppress_tokens=[0])
    assert endless.truncated.tolist() == [True]
    assert endless.english_sequences.shape[1] + processor(TEXTS[:1], "de")["prompt_ids"].shape[1] == 512


def test_rows_that_have_ended_leave_the_batch(backbones):
    model, processor = backbones.bridge()
    end, rows = early_end(model, processor), []
    model.llm.lm_head.register_forward_hook(lambda module, args, output: rows.append(len(output)))
    output = generate(model, processor, eos_token_id=end)
    assert rows == output.english_mask.sum(0).tolist() and rows[-1] < rows[0]


@pytest.mark.parametrize("llm", ["llama", "gpt2", "gemma3"])
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 5.0}, {"do_sample": True, "top_k": 5}], ids=str)
@pytest.mark.parametrize("is_fused", [True, False])
def test_packed_decoding_equals_the_stock_loop(backbones, monkeypatch, llm, settings, is_fused):
    monkeypatch.setattr("hf_lmtools.runtime.attention.MIN_MATMUL_TOKENS", 10**6 * is_fused)
    model, processor = backbones.bridge(llm=llm)
    outputs = []
    for attention in ("packed_sdpa", "sdpa"):
        model.llm.set_attn_implementation(attention)
        torch.manual_seed(0)
        outputs.append(generate(model, processor, **settings))
    assert_close(dict(outputs[0]), dict(outputs[1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("translator", TRANSLATORS)
def test_plain_translation_equals_the_stock_loop(backbones, translator):
    model, processor = backbones.bridge(translator)
    vocabulary = processor.translator_vocabulary
    inputs = vocabulary.translation_inputs(GERMAN, ["de"] * 8, ["fr"] * 8)
    stock = model.translate(**inputs, return_dict_in_generate=True).sequences
    assert torch.equal(model.translate(**inputs), stock)
    assert len({int((row != vocabulary.pad_id).sum()) for row in stock}) > 1


def test_label_columns_are_ignored(backbones):
    model, processor = backbones.bridge()
    batch = batch_of(processor)
    bare = {
        name: value for name, value in batch.items() if not name.startswith(("labels", "shift", "english", "target"))
    }
    assert torch.equal(model.generate(**batch, **SHORT), model.generate(**bare, **SHORT))


def test_without_a_decoder_the_answer_is_the_llms(backbones):
    model, processor = backbones.bridge(translator=None, encoder="xlmr")
    ids = model.generate(**processor(TEXTS, "de"), max_new_tokens=5)
    assert processor.batch_decode(ids) == processor.tokenizer.batch_decode(ids)
    with pytest.raises(ValueError, match="English only"):
        processor(TEXTS, "de", "fr")


def test_passing_only_the_ids_names_the_remedy(backbones):
    model, processor = backbones.bridge()
    with pytest.raises(ValueError, match="Pass all that the processor returns"):
        model.generate(processor(GERMAN[:1], "de", "fr")["input_ids"])


def test_a_missing_target_language_is_an_error(backbones):
    model, processor = backbones.bridge()
    with pytest.raises(ValueError, match="Pass `tgt_lang`"):
        model.generate(**processor(TEXTS, "de"))


def test_threads_share_one_model_and_processor(backbones):
    model, processor = backbones.bridge()

    def answer(job):
        return model.generate(**processor(*job), **SHORT).tolist()

    jobs = [(GERMAN[:2], "de", "fr"), (FRENCH[:3], "fr", "cs")] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, jobs)) == [answer(job) for job in jobs]
