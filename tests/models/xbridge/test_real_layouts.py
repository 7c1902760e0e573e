"""Tests backbones in the forms in which they are published, each as a tiny random model in the real file layout."""

import json

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from hf_lmtools import XBridgeForConditionalGeneration as Bridge
from hf_lmtools import XBridgeProcessor, log_likelihood
from hf_lmtools.models.xbridge.generation_xbridge import Prompt
from hf_lmtools.runtime import packing
from tests import tiny
from tests.pipelines.helpers import pipeline_of
from tests.tiny import GERMAN, GQA, batch_of, gradients

SHORT = {"max_new_tokens": 4, "decoder_kwargs": {"max_new_tokens": 4}}
TEXT = {**GQA, "head_dim": 8, "vocab_size": 320, "pad_token_id": 0, "eos_token_id": 0, "bos_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA4 = {**TEXT, "global_head_dim": 8, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 0}
MULTIMODAL = {
    "gemma3": ("gemma3", {"text_config": TEXT, "vision_config": VISION | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"text_config": GEMMA4, "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}}),
    "gemma4 with per-layer inputs": ("gemma4", {"text_config": GEMMA4 | {"hidden_size_per_layer_input": 4}}),
    "mistral3": ("mistral3", {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": VISION}),
}
IDS = torch.tensor([[5, 9, 200, 31]])


def multimodal(kind, folder):
    """Saving renames the weights to the published layout, such as `language_model.model.layers` for Gemma 3."""
    model_type, fields = MULTIMODAL[kind]
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(
        hf.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
    )
    for part in (model, tiny.llm_tokenizer()):
        part.save_pretrained(folder)
    return model.eval()


def build(backbones, llm, **options):
    sources = {"translator": backbones["nllb"], "llm": llm}
    return Bridge.from_backbones(**sources, **{"dtype": torch.float32} | options), XBridgeProcessor.from_backbones(
        **sources
    )


def holds_its_llm(folder):
    return any(name.startswith("llm.") for name in load_file(folder / "model.safetensors"))


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_llms_text_model_trains_answers_and_reloads(backbones, tmp_path, kind):
    whole = multimodal(kind, tmp_path / "llm")
    model, processor = build(backbones, tmp_path / "llm")
    assert_close(model.llm(IDS).logits, whole(IDS).logits)
    assert not any("vision" in name for name, _ in model.named_parameters())
    assert all(
        each.any() for name, each in gradients(model, model(**batch_of(processor)).loss).items() if "block" in name
    )

    inputs = processor(GERMAN[:2], "de", "fr")
    expected = [model.generate(**inputs, **SHORT, num_beams=beams) for beams in (1, 2)]
    for bundle in (False, True):
        model.save_pretrained(folder := tmp_path / str(bundle), bundle_backbones=bundle)
        assert holds_its_llm(folder) == bundle
        again = hf.AutoModel.from_pretrained(folder)
        assert_close([again.generate(**inputs, **SHORT, num_beams=beams) for beams in (1, 2)], expected)
    assert_close(hf.AutoModel.from_pretrained(tmp_path / "False", llm=whole).generate(**inputs, **SHORT), expected[0])
    ids = torch.cat([IDS.new_zeros(1, 1), IDS], dim=1)
    expected_score = whole(ids).logits[0, :-1].log_softmax(-1).gather(1, IDS.T).sum().item()
    assert log_likelihood(tmp_path / "llm", IDS).lower == pytest.approx(expected_score, rel=1e-4)


def test_per_layer_inputs_are_the_tokens_own_and_the_pads_for_mapped_text(backbones, tmp_path):
    multimodal("gemma4 with per-layer inputs", tmp_path)
    model, processor = build(backbones, tmp_path)
    batch = processor(GERMAN[0], "de", english="A dog runs.")
    ids = torch.cat([batch["prompt_ids"], batch["labels"][:, :-1]], dim=1)
    types = torch.nn.functional.pad(batch["prompt_token_types"], (0, batch["labels"].shape[1] - 1))
    per_layer = model.llm.model.get_per_layer_inputs(ids.masked_fill(types == 1, 0), None)
    embeds = model.embed(Prompt(ids, ids >= 0, types, batch["input_ids"], batch["attention_mask"], None)).embeds
    logits = model.llm(inputs_embeds=embeds, per_layer_inputs=per_layer).logits[0, -batch["labels"].shape[1] :]
    assert_close(model.set_stage(2)(**batch).loss, torch.nn.functional.cross_entropy(logits, batch["labels"][0]))

    prompt = processor.for_bare_llm(["Hi"], ["en"], ["en"], "answer")["prompt_ids"]
    expected = processor.decode_english(
        model.llm.generate(prompt, max_new_tokens=4, do_sample=False)[:, prompt.shape[1] :]
    )
    assert (
        pipeline_of(model, processor)("Hi", src_lang="en", task="answer", **SHORT)[0]["generated_text"] == expected[0]
    )


def test_an_llm_that_takes_only_its_own_embeddings_is_refused_when_the_bridge_is_built(
    backbones, tmp_path, monkeypatch
):
    multimodal("gemma4 with per-layer inputs", tmp_path)
    monkeypatch.setattr("hf_lmtools.models.xbridge.executor.has_per_layer_inputs", lambda llm: False)
    with pytest.raises(ValueError, match="cannot generate from `inputs_embeds`"):
        build(backbones, tmp_path)


def test_float16_recognises_its_backbones_and_still_refuses_others(backbones, tmp_path):
    for part in build(backbones, backbones["llama"]):
        part.save_pretrained(tmp_path / "bridge")
    model = hf.pipeline("xbridge", model=tmp_path / "bridge", dtype=torch.float16).model
    assert (model.llm.dtype, model.translator.dtype) == (torch.float16, torch.float16)
    model.save_pretrained(tmp_path / "half")
    assert not holds_its_llm(tmp_path / "half")
    assert hf.AutoModel.from_pretrained(tmp_path / "half", dtype=torch.float32).llm.dtype == torch.float32

    live = hf.AutoModelForCausalLM.from_pretrained(backbones["llama"], dtype=torch.float16)
    assert hf.AutoModel.from_pretrained(tmp_path / "bridge", llm=live).llm is live
    live.lm_head.weight.data[0, 0] += 1
    live.save_pretrained(tmp_path / "changed")
    for other in (live, tmp_path / "changed"):
        with pytest.raises(ValueError, match="has other weights"):
            hf.AutoModel.from_pretrained(tmp_path / "bridge", llm=other, dtype=torch.float16)


def adapter(base, folder, seed=0, targets=("q_proj", "v_proj")):
    torch.manual_seed(seed)
    model = get_peft_model(base, LoraConfig(target_modules=list(targets), init_lora_weights=False))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("kind", ["llama", "tied head", "gemma3"])
def test_an_adapters_folder_is_the_llm_that_it_makes(backbones, tmp_path, kind):
    if kind == "gemma3":
        multimodal(kind, tmp_path / "base")
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    else:
        base = hf.AutoModelForCausalLM.from_pretrained(backbones["gemma2" if kind == "tied head" else kind])
    tuned = adapter(base, tmp_path / "adapter", targets=["q_proj", "lm_head" if kind == "tied head" else "v_proj"])
    model, processor = build(backbones, tmp_path / "adapter")
    assert_close(model.llm(IDS).logits, tuned(IDS).logits, atol=1e-4, rtol=1e-4)
    assert log_likelihood(tmp_path / "adapter", "A dog.").lower == pytest.approx(
        log_likelihood(tuned, "A dog.", processor.tokenizer).lower, rel=1e-4
    )
    model.save_pretrained(tmp_path / "bridge")
    assert not holds_its_llm(tmp_path / "bridge")
    for dtype in (torch.bfloat16, torch.float16, torch.float32):  # Merging rounds differently in each.
        again = hf.AutoModel.from_pretrained(tmp_path / "bridge", dtype=dtype)
    assert_close(again.llm(IDS).logits, model.llm(IDS).logits)


def test_another_adapter_is_another_llm_also_on_quantised_weights(backbones, tmp_path):
    for seed in range(2):
        adapter(hf.AutoModelForCausalLM.from_pretrained(backbones["llama"]), tmp_path / str(seed), seed)
    model, processor = build(backbones, tmp_path / "0")
    model.save_pretrained(tmp_path / "bridge")
    quantised = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    for options in ({}, quantised):
        with pytest.raises(ValueError, match="has other weights"):
            hf.AutoModel.from_pretrained(tmp_path / "bridge", llm=tmp_path / "1", **options)
    small = hf.AutoModel.from_pretrained(tmp_path / "bridge", **quantised)
    assert any("lora_A" in name for name, _ in small.llm.named_parameters())
    small(**batch_of(processor)).loss.backward()
    small.save_pretrained(tmp_path / "again")
    assert_close(hf.AutoModel.from_pretrained(tmp_path / "again").llm(IDS).logits, model.llm(IDS).logits)


def test_an_adapter_of_virtual_tokens_and_an_llm_without_its_head_are_refused(backbones, tmp_path):
    base = hf.AutoModelForCausalLM.from_pretrained(backbones["llama"])
    base.save_pretrained(tmp_path / "headless")
    weights = load_file(path := tmp_path / "headless/model.safetensors")
    save_file({name: weight.clone() for name, weight in weights.items() if "lm_head" not in name}, path)
    get_peft_model(base, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(
        tmp_path / "prompt"
    )
    for name, message in {"headless": "would be random", "prompt": "virtual tokens"}.items():
        with pytest.raises(ValueError, match=message):
            Bridge.from_backbones(backbones["nllb"], tmp_path / name)


def template(answer, last_answer, generation_prompt):
    """Returns a chat template with its own form for earlier answers, the last answer and the generation prompt."""
    turns = "{% if m.role != 'assistant' %}<|im_start|>{{ m.content }}<|im_end|>"
    turns += "{% elif loop.last %}" + last_answer + "{% else %}" + answer + "{% endif %}"
    text = (
        "{% for m in messages %}"
        + turns
        + "{% endfor %}{% if add_generation_prompt %}{{ "
        + repr(generation_prompt)
        + " }}{% endif %}"
    )
    return text.replace("@", "{{ m.content }}")


@pytest.mark.parametrize(
    ("forms", "prompt_end", "end"),
    [
        (["A:@<|im_end|>", "A:@<|im_end|>", "A:<think>\n"], "A:<think>\n\n</think>\n\n", "<|im_end|>"),
        (["A<final>@<|im_end|>", "A<final>@<|endoftext|>", "A"], "A<final>", "<|endoftext|>"),
        (["A:@<|im_end|>", "A:<think></think>@<|im_end|>", "A:<think>"], "A:<think></think>", "<|im_end|>"),
        (["A:@<|im_end|>", "A:<think> </think> @<|im_end|>", "A:"], "A:", "<|im_end|>"),
        (["A: @<|im_end|>", "A: @<|im_end|>", "A:"], "A:", "<|im_end|>"),
    ],
    ids=["DeepSeek-R1", "gpt-oss", "GLM", "Qwen3 Instruct", "Mistral"],
)
def test_a_prompt_ends_where_the_answer_begins_and_not_the_reasoning(backbones, tmp_path, forms, prompt_end, end):
    (tokenizer := tiny.llm_tokenizer()).chat_template = template(*forms)
    processor = XBridgeProcessor(tokenizer, hf.AutoTokenizer.from_pretrained(backbones["nllb"]))
    prompts = [*processor.prompts.values(), *processor.bare_prompts.values()]
    assert all(prompt.endswith(f"<|im_end|>{prompt_end}") for prompt in prompts) and processor.end_token == end

    # A checkpoint may store prompts that end in reasoning. The mappings were trained on theirs, so those must stay.
    old = {
        name: f"{{{field}}}<|im_end|>{forms[2]}"
        for name, field in {"prompts": "source", "bare_prompts": "text"}.items()
    }
    processor.prompts["answer"], processor.bare_prompts["answer"] = old.values()
    processor.save_pretrained(tmp_path)
    again = hf.AutoProcessor.from_pretrained(tmp_path)
    assert (again.prompts["answer"], again.bare_prompts["answer"]) == (
        old["prompts"],
        f"{{text}}<|im_end|>{prompt_end}",
    )


def test_madlads_unknown_character_is_unknown_and_not_an_end_token(backbones, tmp_path):
    processor = XBridgeProcessor.from_backbones(backbones["madlad"], backbones["llama"])
    processor.save_pretrained(tmp_path)
    for vocabulary in (each.translator_vocabulary for each in (processor, hf.AutoProcessor.from_pretrained(tmp_path))):
        (ids,) = vocabulary.sources(["a犬b"], ["de"])
        assert vocabulary.tokenizer.convert_ids_to_tokens(ids) == ["▁", "a", "<unk>", "b", "</s>"] and ids[2] == 0
        assert vocabulary.unknown_characters("a犬b") == {"犬"}


@pytest.mark.parametrize("has_kernel", [True, False])
def test_flash_attention_is_used_only_where_torch_was_built_with_it(monkeypatch, has_kernel):
    monkeypatch.setattr(packing, "HAS_FLASH_KERNEL", has_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    states = torch.zeros(1, 1, 2, 8, dtype=torch.bfloat16)
    assert packing._has_flash_kernel(states, states) == has_kernel


def test_the_processors_options_take_effect_or_are_refused(backbones):
    sources = backbones["nllb"], backbones["llama"]
    options = {
        "bare_prompts": {"answer": "Q: {text}"},
        "instruction": "Be brief.",
        "task": "answer",
        "limits": {"llm": 99},
    }
    processor = XBridgeProcessor.from_backbones(*sources, **options)
    assert (processor.bare_prompts["answer"], processor.instruction, processor.task) == (
        "Q: {text}",
        "Be brief.",
        "answer",
    )
    assert processor.limits == {"llm": 99, "translator": 96, "encoder": 96} and "translate" in processor.bare_prompts
    with pytest.raises(ValueError, match="no option 'bare_prompt'"):
        XBridgeProcessor.from_backbones(*sources, bare_prompt={})
    for kind in (Bridge, XBridgeProcessor):
        with pytest.raises(ValueError, match="`revisions` names 'lm'"):
            kind.from_backbones(*sources, revisions={"lm": "main"})


def test_a_template_that_reads_only_content_parts_gives_the_same_prompts(backbones):
    plain, of_parts, translator = (
        tiny.llm_tokenizer(),
        tiny.llm_tokenizer(),
        hf.AutoTokenizer.from_pretrained(backbones["nllb"]),
    )
    of_parts.chat_template = plain.chat_template.replace("m.content", "m.content[0].text")
    assert XBridgeProcessor(of_parts, translator).to_dict() == XBridgeProcessor(plain, translator).to_dict()
