import torch
from torch.nn import functional as F
from torch.testing import assert_close

from hf_lmtools import Corpus, warm_start_encoder
from hf_lmtools.models.xbridge.vocabularies import Vocabulary
from hf_lmtools.training.xbridge import warm_start
from hf_lmtools.training.xbridge.alignment import best_links, pool_onto_llm_tokens
from hf_lmtools.training.xbridge.warm_start import warm_start_decoder
from tests.tiny import ENGLISH, GERMAN, ROWS, batch_of, weights


def test_states_are_pooled_over_the_characters_of_each_llm_token(backbones):
    for translator in ("nllb", "m2m100"):  # with offsets from the tokenizer, and without
        _, processor = backbones.bridge(translator)
        llm = Vocabulary(processor.tokenizer)
        # These vocabularies spell by letter: code, space, then character i at place i + 2.
        states = (torch.arange(40.0) - 2)[None, :, None]
        pooled = pool_onto_llm_tokens(["The cat sleeps."], states, processor.encoder_vocabulary, llm)
        middles = [(start + end - 1) / 2 for start, end in llm.spans(["The cat sleeps."])[0]]
        assert_close(pooled[0, 1:, 0], torch.tensor(middles[1:]))


def test_co_occurrence_corrects_misleading_cosines():
    # Source word w means English word w, but the cosines point to the other word of each pair.
    pairs = [(first, second) for first in range(5) for second in range(first)] * 3
    links = [(2 * n + side, pair[side], english) for n, pair in enumerate(pairs) for side in (0, 1) for english in pair]
    token, source, english = torch.tensor(links).T
    cosine = torch.where(source == english, 0.50, 0.52)
    meant = torch.tensor(pairs).flatten()
    assert not (best_links(token, source, english, cosine, rounds=0) == meant).any()
    assert torch.equal(best_links(token, source, english, cosine, rounds=2), meant)


def test_the_encoder_warm_start_makes_english_read_as_itself_without_running_the_llm(backbones):
    model, processor = backbones.bridge(encoder_mapping_ratio=32)
    model.llm.model.forward = None
    before = weights(model)
    warm_start_encoder(model, processor, Corpus(ENGLISH, {"de": GERMAN}), steps=400)
    changed = {name for name, weight in weights(model).items() if not torch.equal(weight, before[name])}
    assert all(name.startswith("encoder_mapping") for name in changed)

    inputs = processor("The cat sleeps.", "en")
    mapped = model.encoder_mapping.block(model.encode(inputs.input_ids, inputs.attention_mask))[0, 1:-1]
    read = (mapped @ F.normalize(model.llm.get_input_embeddings().weight).T).argmax(-1)
    own = processor.llm_vocabulary.encode(["The cat sleeps."])[0]
    assert torch.isin(read, torch.tensor(own)).float().mean() > 0.7


def test_the_decoder_warm_start_lowers_the_transport_loss(backbones):
    model, processor = backbones.bridge()
    batch = batch_of(processor)
    before = model(**batch).transport_loss
    warm_start_decoder(model, processor, ROWS, model.answer_states(**batch), steps=100)
    assert model(**batch).transport_loss < before / 3


def test_the_encoder_warm_start_holds_no_more_states_than_its_budget(backbones, monkeypatch):
    held, align_corpus = [], warm_start.align_corpus
    monkeypatch.setattr(warm_start, "align_corpus", lambda *args: held.append(align_corpus(*args)) or held[-1])
    for gib in (1, 2**-17):
        warm_start_encoder(*backbones.bridge(), Corpus(ENGLISH, {"de": GERMAN}), steps=1, max_gib=gib)
    whole, bounded = (states.nbytes for states, _ in held)
    assert 2**12 < bounded <= 2**13 < whole
