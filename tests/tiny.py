"""Tiny random backbones of every supported family, with real tokenizer classes and no downloads."""

import gc
import json
import string
from contextlib import contextmanager

import sentencepiece
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hf_lmtools import XBridgeCollator, XBridgeForConditionalGeneration, XBridgeProcessor
from hf_lmtools.runtime.kv_cache import SlotLayer

SENTENCES = [
    ("A dog runs.", "Ein Hund rennt.", "Un chien court."),
    ("Two men sit on a long bench in the park.", "Zwei Männer sitzen auf einer Bank.", "Deux hommes sont assis."),
    ("Yes", "Ja, das stimmt ganz genau so.", "Oui"),
    ("The girl sings a song.", "Sie singt.", "La fille chante une longue chanson douce."),
    ("It rains.", "Es regnet heute.", "Il pleut."),
    ("We eat bread and cheese.", "Wir essen Brot.", "Nous mangeons du pain."),
    ("The cat sleeps.", "Die kleine Katze schläft.", "Le chat dort."),
    ("He reads.", "Er liest ein Buch.", "Il lit un livre."),
]
ENGLISH, GERMAN, FRENCH = map(list, zip(*SENTENCES, strict=True))
ROWS = [
    {"source": de, "src_lang": "de", "english": en, "target": fr, "tgt_lang": "fr"}
    if index % 3
    else {"source": fr, "src_lang": "fr", "english": en, "target": de, "tgt_lang": "de"}
    for index, (en, de, fr) in enumerate(SENTENCES)
]
CHARACTERS = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "ä"]
PIECES = [(piece, -1.0) for piece in CHARACTERS]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Large enough that every input visibly changes every output.
INIT = {"initializer_range": 0.3}
LLM_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, **INIT}
GQA = {**LLM_SHAPE, "num_key_value_heads": 2}
LLMS = {
    "llama": ("llama", GQA),
    "qwen2": ("qwen2", GQA),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 512, **INIT}),
    "gemma2": ("gemma2", {**GQA, "head_dim": 8, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", {**GQA, "head_dim": 8, "query_pre_attn_scalar": 8}),
    "short_window": ("mistral", {**GQA, "sliding_window": 16}),
    "granite": ("granite", {**GQA, "embedding_multiplier": 3.0, "logits_scaling": 2.0}),
    "nemotron": ("nemotron", GQA),  # claims to pass arguments on to its attention, and does not
    "opt": ("opt", {**LLM_SHAPE, "ffn_dim": 48, "word_embed_proj_dim": 24, "init_std": 0.3}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 3, "n_head": 4, **INIT}),
    "lfm2": ("lfm2", {**GQA, "layer_types": ["conv", "full_attention", "conv"]}),
}
TRANSLATORS = ["nllb", "m2m100", "mbart", "t5", "madlad"]


def llm_tokenizer(chat=True):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(ENGLISH, trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|endoftext|>",
        bos_token=None if chat else "<|endoftext|>",
        chat_template=CHAT_TEMPLATE if chat else None,
    )


def make_llm(name):
    tokenizer = llm_tokenizer(chat=name != "gpt2")
    model_type, shape = LLMS[name]
    config = hf.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=0, pad_token_id=None, **shape
    )
    return hf.AutoModelForCausalLM.from_config(config), tokenizer


def make_bart_like(config_class, tokenizer, vocab_size):
    config = config_class(
        vocab_size=vocab_size,
        d_model=16,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SHAPE.items()},
        max_position_embeddings=96,
        init_std=0.3,
        scale_embedding=True,
        attention_dropout=0.1,
        decoder_start_token_id=2,
    )
    return hf.AutoModelForSeq2SeqLM.from_config(config), tokenizer


BART_SHAPE = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}


def make_madlad():
    """Its special tokens are in another order than T5's, and it pads with `<s>`."""
    model, tokenizer = make_t5(["<unk>", "<s>", "</s>", "<2en>", "<2de>", "<2fr>", "<2cs>"], tied=False, pad="<s>")
    for config in (model.config, model.generation_config):
        config.pad_token_id, config.eos_token_id = 1, 2
    return model, tokenizer


def make_t5(specials=("<pad>", "</s>", "<unk>"), tied=True, config_class=hf.T5Config, pad="<pad>"):
    vocab = [*((token, 0.0) for token in specials), *PIECES]
    config = config_class(
        vocab_size=len(vocab), d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, tie_word_embeddings=tied
    )
    config.decoder_start_token_id = 0
    model = hf.AutoModelForSeq2SeqLM.from_config(config)
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.3)
    return model, hf.T5Tokenizer(vocab=vocab, extra_ids=0, pad_token=pad, model_max_length=96)


def make_backbone(name, folder):
    if name in LLMS:
        return make_llm(name)
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if name == "nllb":
        vocab = {token: index for index, token in enumerate(specials + CHARACTERS)}
        codes = ["eng_Latn", "deu_Latn", "fra_Latn", "ces_Latn"]
        tokenizer = hf.NllbTokenizer(vocab=vocab, merges=[], extra_special_tokens=codes)
        return make_bart_like(hf.M2M100Config, tokenizer, len(tokenizer))
    if name == "m2m100":
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*ENGLISH, *GERMAN, *FRENCH, "".join(CHARACTERS[1:])]),
            model_prefix=str(folder / "pieces"),
            model_type="char",
            minloglevel=2,
        )
        (folder / "pieces.json").write_text(json.dumps({t: i for i, t in enumerate(specials + CHARACTERS)}))
        tokenizer = hf.M2M100Tokenizer(str(folder / "pieces.json"), str(folder / "pieces.model"))
        model, _ = make_bart_like(hf.M2M100Config, tokenizer, max(tokenizer.lang_code_to_id.values()) + 9)
        model.generation_config.num_beams = 5
        return model, tokenizer
    if name == "mbart":
        tokenizer = hf.MBart50Tokenizer(vocab=[("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *PIECES])
        model, _ = make_bart_like(hf.MBartConfig, tokenizer, len(tokenizer))
        model.final_logits_bias.normal_()
        return model, tokenizer
    if name == "t5":
        return make_t5()
    if name == "madlad":
        return make_madlad()
    if name == "mt5":
        return make_t5(config_class=hf.MT5Config)
    assert name == "xlmr"
    tokenizer = hf.XLMRobertaTokenizer(vocab=[(token, 0.0) for token in specials] + PIECES)
    config = hf.XLMRobertaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=98, **LLM_SHAPE | {"hidden_size": 24}
    )
    return hf.XLMRobertaForMaskedLM(config), tokenizer


class Backbones:
    """Saves each backbone the first time that its path is asked for."""

    def __init__(self, root):
        self.root = root

    def __getitem__(self, name):
        folder = self.root / name
        if not folder.exists():
            folder.mkdir()
            with torch.random.fork_rng():
                torch.manual_seed(0)
                for part in make_backbone(name, folder):
                    part.save_pretrained(folder)
        return str(folder)

    def bridge(self, translator="nllb", llm="llama", encoder=None, dtype=torch.float32, use_decoder=True, **options):
        """A bridge whose trained parts all differ from their starting values, and its processor."""
        roles = {"translator": translator, "llm": llm, "encoder": encoder}
        paths = {role: self[name] for role, name in roles.items() if name} | {"use_decoder": use_decoder}
        torch.manual_seed(0)
        model = XBridgeForConditionalGeneration.from_backbones(**paths, dtype=dtype, **options)
        with torch.no_grad():
            for name, parameter in trained(model).items():
                parameter += torch.randn_like(parameter) * (0.002 if "offsets" in name else 0.1)
        model.config.has_trained_encoder_mapping = True
        return model, XBridgeProcessor.from_backbones(**paths)


def trained(model):
    parts = ("encoder_mapping", "decoder_mapping", "cross_attention")
    return {name: parameter for name, parameter in model.named_parameters() if name.startswith(parts)}


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def gradients(model, loss):
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(
        zip(parameters, torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True), strict=True)
    )


def batch_of(processor, rows=ROWS):
    return XBridgeCollator(processor)(rows)


def write_corpus(folder, line="{text} {number}"):
    for language, texts in {"en": ENGLISH, "de": GERMAN, "fr": FRENCH}.items():
        lines = [line.format(text=text, number=number) + "\n" for number in range(3) for text in texts]
        (folder / f"train.{language}").write_text("".join(lines), encoding="utf-8")
    return str(folder / "train")


@contextmanager
def no_cache_left_behind():
    """In a reference cycle, a cache would keep its memory, and a CUDA graph could be destroyed during a capture."""
    gc.collect()
    gc.disable()
    try:
        yield
        assert not any(type(each) is SlotLayer for each in gc.get_objects())
    finally:
        gc.enable()
