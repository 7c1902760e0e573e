"""The ways in which users of perplexity tools get hurt, one by one."""

import json
import math
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounter
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, BertTokenizer

from hf_lmtools import LMToolsConfig, compare, log_likelihood, tokenizer_for
from hf_lmtools.likelihood import batching, network
from hf_lmtools.models.lmtools.modeling_lmtools import model_for
from hf_lmtools_command import main
from tests.likelihood import two_processes
from tests.likelihood.helpers import masked_lm, plain_score
from tests.models.lmtools.helpers import MASK, OBJECTIVES, SHAPE, make_model, random_ids
from tests.tiny import ENGLISH
from tests.training.helpers import run_on_two_processes

WORD, PARAGRAPH = "Yes", " ".join(ENGLISH[:3])


def ours(objective, kind="word", **fields):
    tokenizer = tokenizer_for(objective, ENGLISH, kind, 300)
    torch.manual_seed(0)
    return model_for(LMToolsConfig.for_tokenizer(tokenizer, objective=objective, **SHAPE | fields)).eval(), tokenizer


def ends(result):
    return [end for text in result.texts for end in (text.lower, text.upper)]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_word_beside_a_paragraph_scores_as_it_does_alone_and_counts_by_its_tokens(objective):
    model, tokenizer = ours(objective, block_size=4)
    both, *alone = (
        log_likelihood(model, texts, tokenizer, block_size=4) for texts in ([WORD, "", PARAGRAPH], WORD, [PARAGRAPH])
    )
    assert [text.lower for text in both.texts] == pytest.approx([alone[0].lower, 0, alone[1].lower], abs=1e-5)
    assert [text.num_tokens for text in both.texts] == [1, 0, 14] and both.texts[1].perplexity_upper is None
    assert both.perplexity_upper == pytest.approx(math.exp(-both.lower / 15))
    assert both.perplexity_upper != pytest.approx((alone[0].perplexity_upper + alone[1].perplexity_upper) / 2, rel=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    "options", [{}, {"budget": 128}, {"budget": 60, "steps": 3}, {"method": "confidence"}], ids=str
)
def test_a_seed_gives_the_same_result_however_the_work_is_batched(monkeypatch, objective, options):
    model, texts = make_model(objective, block_size=8, bos_token_id=0), [random_ids(n) for n in (1, 19, 8)]
    expected = log_likelihood(model, texts, block_size=8, **options)
    assert ends(log_likelihood(model, texts, block_size=8, batch_size=3, **options)) == pytest.approx(
        ends(expected), abs=1e-4
    )
    monkeypatch.setattr(batching, "MAX_ENTRIES", 1)
    assert ends(log_likelihood(model, texts, block_size=8, **options)) == pytest.approx(ends(expected), abs=1e-4)
    assert (
        abs(log_likelihood(model, texts, block_size=8, seed=1, **options).lower - expected.lower) < 1e-4
    ) == expected.exact


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_texts_blocks_come_in_its_order_and_add_up_to_it(objective):
    model, ids = make_model(objective, block_size=4, bos_token_id=0), random_ids(14).tolist()
    text, empty = log_likelihood(model, [ids[3:], []], prompts=[ids[:3], []], block_size=4, window=8, budget=10).texts
    sizes = {"causal": [1] * 11, "masked": [4, 4, 3], "block_diffusion": [1, 4, 4, 2]}[objective]
    assert [len(block.ids) for block in text.blocks] == sizes and not list(empty.blocks)
    assert [token for block in text.blocks for token in block.ids] == ids[3:]
    assert [block.lower == block.upper for block in text.blocks] == [size < 4 for size in sizes]
    assert [sum(end) for end in list(zip(*text.blocks, strict=True))[1:]] == pytest.approx([text.lower, text.upper])
    if objective != "masked":  # which would see another length
        alone = log_likelihood(model, [ids[3:4]], prompts=[ids[:3]])
        assert text.blocks[0].lower == pytest.approx(alone.lower, abs=1e-5)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_only_the_text_that_greedy_decoding_writes_is_greedy(objective):
    model, pairs = make_model(objective, block_size=4, bos_token_id=1), list(product(range(MASK), repeat=2))
    result = log_likelihood(model, pairs, prompts=[[5]] * len(pairs), method="confidence")
    if objective == "causal":
        written = model.generate(torch.tensor([[1, 5]]), max_new_tokens=2, do_sample=False)[0, 1:]
    else:
        written = torch.tensor([5, MASK, MASK])
        for _ in range(2):
            best = model(written[None]).logits[0, :, :MASK].softmax(-1).max(-1)
            place = best.values.masked_fill(written != MASK, 0).argmax()
            written[place] = best.indices[place]
    assert [[5, *pair] for pair, text in zip(pairs, result.texts, strict=True) if text.is_greedy] == [written.tolist()]
    assert log_likelihood(model, pairs[:1]).texts[0].is_greedy is None


def test_a_guided_block_meets_the_same_calls_at_any_batch_size():
    """Its samples depend on the model's outputs, so even a batch's rounding must not differ."""
    calls = {None: [], 3: []}
    for batch_size, seen in calls.items():
        model = make_model("masked")
        model.model.layers[0].register_forward_hook(lambda *call, seen=seen: seen.append(call[2]))
        log_likelihood(model, random_ids(3, 16), block_size=8, budget=128, batch_size=batch_size)
    torch.testing.assert_close(*calls.values(), atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(tmp_path):
    run_on_two_processes("-m", "tests.likelihood.two_processes", tmp_path)
    expected = two_processes.score()
    for rank in (0, 1):
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert (found["num_tokens"], found["states"]) == (321, expected.states) and not found["exact"]
        found_ends = [text[f"log_likelihood_{end}"] for text in found["texts"] for end in ("lower", "upper")]
        assert found_ends == pytest.approx(ends(expected), abs=1e-4)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_text_longer_than_the_context_is_scored_whole(objective):
    model, ids = make_model(objective, "learned", max_position_embeddings=8, bos_token_id=0), random_ids(15).tolist()
    result = log_likelihood(model, [ids], block_size=4)
    last = 8 if objective == "block_diffusion" else 7
    parts = log_likelihood(model, [ids[:8], ids[8:12], ids[12:]], prompts=[[], ids[4:8], ids[last:12]], block_size=4)
    assert result.lower == pytest.approx(parts.lower, abs=1e-4) and result.num_tokens == 15
    assert "window:8|stride:4" in result.signature


def test_robertas_context_is_shorter_than_its_table(backbones):
    tokenizer = AutoTokenizer.from_pretrained(backbones["xlmr"])
    result = log_likelihood(backbones["xlmr"], PARAGRAPH * 3, block_size=1)
    assert result.num_tokens == len(tokenizer.tokenize(PARAGRAPH * 3)) > 98 and "window:96" in result.signature


@pytest.mark.parametrize("case", ["adds its own", "has none", "has no end either"])
def test_a_text_gets_one_start_token_or_none(case):
    model, tokenizer = ours("causal")
    ids, tokenizer.pad_token = torch.tensor([tokenizer(PARAGRAPH)["input_ids"]]), None
    for name in {"adds its own": [], "has none": ["bos"], "has no end either": ["bos", "eos"]}[case]:
        setattr(tokenizer, f"{name}_token", None)
        setattr(model.config, f"{name}_token_id", None)
    ids = ids[:, 1:] if case == "has no end either" else ids
    result = log_likelihood(model, [PARAGRAPH, WORD], tokenizer)
    assert result.texts[0].lower == pytest.approx(-model(ids, labels=ids, num_items_in_batch=1).loss.item())
    assert bool(result.caveats) == (case == "has no end either")


def test_special_tokens_are_shown_and_the_tail_is_a_shorter_block():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "runs", "mask", "[", "]"]
    model, tokenizer = masked_lm(), BertTokenizer({word: index for index, word in enumerate(words)})
    result = log_likelihood(model, "A dog [MASK]", tokenizer, block_size=3, prompts="runs ")
    expected, _ = plain_score(model, [2, 7, 5, 6, 9, 8, 10], [(2, 5), (5, 7)], 4, after=[3])
    assert result.lower == pytest.approx(expected, abs=1e-5) and (result.num_tokens, result.num_bytes) == (5, 13)
    assert len(result.caveats) == 2 and "letter case" in result.caveats[1]


def test_a_typed_mask_token_is_never_a_target():
    model, tokenizer = ours("masked")
    typed, unknown = (log_likelihood(model, text, tokenizer) for text in ("A <mask> runs.", "A zebra runs."))
    assert typed.lower == unknown.lower and "does not know" in typed.caveats[-1]


def test_memory_does_not_grow_with_a_texts_length_or_the_vocabulary(monkeypatch):
    monkeypatch.setitem(network.LOGITS_AT_ONCE, "cpu", 100 * 5000)
    model, tokens, logits = masked_lm(vocab_size=5000, positions=512), [], []
    model.bert.encoder.register_forward_hook(lambda *call: tokens.append(call[2][0].shape[:2].numel()))
    model.cls.register_forward_hook(lambda *call: logits.append(call[2].shape[:2].numel()))
    assert log_likelihood(model, [random_ids(400)], mask_token_id=MASK, method="pseudo").states == 400
    assert max(tokens) <= 2048 and max(logits) <= 100 and sum(logits) < 450


def test_models_with_other_tokenizers_are_compared_in_bits_per_byte():
    results = [
        log_likelihood(model, ENGLISH, tokenizer) for model, tokenizer in (ours("causal"), ours("causal", "bpe"))
    ]
    for result in results:
        assert result.bits_per_byte_upper == pytest.approx(-result.lower / math.log(2) / len("".join(ENGLISH)))
    comparison = compare(*results)
    assert comparison.verdict == "better" and "bits per byte" in comparison.notes[0]


def test_a_model_is_scored_without_dropout_and_left_as_it_was(monkeypatch):
    model, texts = make_model("block_diffusion", dropout=0.5).double(), random_ids(2, 8)
    expected = log_likelihood(model, texts).lower
    model.train().model.layers[0].eval()
    monkeypatch.setattr(type(model), "to", None)
    modes, random = [part.training for part in model.modules()], torch.get_rng_state()
    assert log_likelihood(model, texts).lower == expected and model.dtype == torch.float64
    assert modes == [part.training for part in model.modules()] and torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("objective", ["masked", "block_diffusion"])
def test_compiled_layers_give_the_same_value_from_graphs_that_serve_every_layer(objective):
    model, texts = make_model(objective, num_hidden_layers=9), [random_ids(length) for length in (3, 30, 11)]
    expected, model.model.compiling.enabled = log_likelihood(model, texts, block_size=4).lower, True
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=(counter := CompileCounter())):
        assert log_likelihood(model, texts, block_size=4).lower == pytest.approx(expected)
    assert 0 < counter.frame_count < 9


def test_an_adapter_and_a_compiled_model_are_scored_as_what_they_wrap():
    model, texts = make_model("block_diffusion"), random_ids(2, 8)
    plain = log_likelihood(model, texts).lower
    assert log_likelihood(torch.compile(model), texts).lower == plain
    adapted = get_peft_model(model, LoraConfig(target_modules=["qkv_proj"], init_lora_weights=False))
    assert (
        plain
        != log_likelihood(adapted, texts).lower
        == pytest.approx(log_likelihood(adapted.merge_and_unload(), texts).lower)
    )


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([[1, 2]], {"block_size": 8}, "attends in blocks of 4"),
        ([[1, 2], [1, MASK]], {}, "Text 1 holds the mask token"),
        ([[1, 99]], {}, "id 99, which the model lacks"),
        ([[1, 2, 3, 4]], {"budget": 4}, "needs at least 7 states"),
        ([[1]], {"budget": 10**9}, "at most"),
        ([[1]], {"steps": 0}, "at least 1"),
        ([[1]], {"method": "tube"}, "Use one of"),
        ([[1]], {"stride": 6}, "multiple of 4"),
        ([[1]], {"window": 2}, "less than a block"),
        ([[1]], {"mask_token_id": 3}, "this model's is 22"),
        ([[1]], {"prompts": [[1], [2]]}, "one prompt for each"),
        ([[1]], {"surrogate": make_model("masked"), "method": "paper"}, "must be a causal LM"),
        (["a"], {}, "Pass `tokenizer=`"),
        ([], {}, "nothing to score"),
        (["a", None], {}, r"`texts\[1\]` is None"),
        ([1, 2], {}, "lists of token ids"),
        ({"input_ids": [[1]]}, {}, "is a dict"),
    ],
)
def test_bad_input_is_refused_with_the_remedy(texts, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        log_likelihood(make_model("block_diffusion"), texts, **options)


def test_models_that_have_no_such_likelihood_are_refused(backbones, tmp_path):
    masked_lm().save_pretrained(tmp_path)
    masked_lm().bert.save_pretrained(tmp_path / "headless")
    refused = {
        "sees later tokens": AutoModelForCausalLM.from_pretrained(tmp_path),
        "with its head": AutoModel.from_pretrained(tmp_path),
        "a causal or a masked LM": AutoModelForSeq2SeqLM.from_pretrained(backbones["t5"]),
        "would be random": tmp_path / "headless",
        "Pass `mask_token_id=`": lambda ids: ids,
    }
    for message, model in refused.items():
        with pytest.raises(ValueError, match=message):
            log_likelihood(model, [[3, 4]])


def test_a_text_scores_the_same_wherever_the_space_before_it_was_typed(backbones):
    pairs = [("The girl ", "sings"), ("The girl", " sings")]
    first, second = (log_likelihood(backbones["llama"], text, prompts=prompt) for prompt, text in pairs)
    assert (first.lower, first.num_tokens, first.num_bytes) == (second.lower, second.num_tokens, second.num_bytes)


def test_a_text_that_ends_the_prompts_last_word_is_not_made_a_word_of_its_own():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "two", "dog", "dogs", "s", "cat", "##s"]
    model, tokenizer = masked_lm(), BertTokenizer({word: index for index, word in enumerate(words)})
    result = log_likelihood(model, ["s", "s"], tokenizer, prompts=["Two dog", "Two cat"])
    assert [[words[each] for block in text.blocks for each in block.ids] for text in result.texts] == [
        ["dogs"],
        ["##s"],
    ]


@pytest.mark.parametrize("document", ["line", "file"])
def test_the_command_scores_a_files_text_as_python_reads_it(backbones, tmp_path, capsys, document):
    (path := tmp_path / "wiki.txt").write_bytes(" \r\n = A dog = \r\n \r\n It\N{NO-BREAK SPACE}rains . \r\n".encode())
    text = path.read_text(encoding="utf-8")
    texts = [text] if document == "file" else [line for line in text.splitlines() if line.strip()]
    command = [
        "eval",
        "likelihood",
        f"--model={backbones['llama']}",
        f"--data={path}",
        f"--document={document}",
        "--json",
    ]
    assert main(command) == 0
    assert (
        json.loads(capsys.readouterr().out)["log_likelihood_lower"] == log_likelihood(backbones["llama"], texts).lower
    )
