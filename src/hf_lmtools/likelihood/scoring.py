"""Implements `log_likelihood`, the one function behind the metric, the Trainer callback and the command."""

import logging
from array import array
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from .._version import __version__
from ..models.foreign.conventions import Overrides
from ..runtime.attention import attention_for_any_shape
from .batching import score_blocks
from .corpus import ScoredCorpus
from .estimates import Tally
from .exact import RULES
from .lattice import Ints
from .loading import load_model, load_tokenizer
from .result import BlockScores, LikelihoodResult, TextScore, block_records, rests_on_few_samples, warnings_about
from .scored_model import CAUSAL, FULL_ATTENTION, ScoredModel, in_eval_mode
from .settings import Settings, check_counts

logger = logging.getLogger(__name__)


@torch.no_grad()
@attention_for_any_shape()
def log_likelihood(
    model: Any,
    texts: Any,
    tokenizer: Any = None,
    *,
    prompts: Any = None,
    block_size: int | None = None,
    steps: int | None = None,
    budget: int = 1024,
    seed: int = 0,
    method: str = "auto",
    surrogate: Any = None,
    window: int | None = None,
    stride: int | None = None,
    mask_token_id: int | None = None,
    keep_mask_logit: bool | None = None,
    attention: str | None = None,
    shift_logits: bool | None = None,
    batch_size: int | None = None,
    accelerator: Any = None,
    progress: bool = False,
) -> LikelihoodResult:
    """Computes the log-likelihood of texts, exactly if the budget allows and otherwise between two bounds.

    A causal model is always scored exactly. For a masked or diffusion model, each text is cut into blocks, and a
    block's likelihood is its mean probability over all orders of unmasking it.

    Args:
        model: a causal, masked or block diffusion LM, its id or folder, or a callable from masked ids to logits.
        texts: the texts to score, as strings or as lists of token ids. Every listed id is scored.
        tokenizer: a tokenizer, or its id or folder. The default is the model's own.
        prompts: context that is shown before each text and not scored. A single string is used for all texts.
        block_size: the number of tokens that are unmasked, in any order, before the next ones. The default is a block
            diffusion model's own size, and otherwise the whole text.
        steps: the number of diffusion steps per block. By default, the tokens are unmasked one at a time.
        budget: the maximum number of network evaluations per block. A block of `n` tokens needs `2^n - 1` to be exact.
        seed: the seed for the sampled orders.
        method: the estimator. `auto` is exact where the budget allows, and otherwise gives the tightest bounds.
            `orders` always samples uniform orders, and `paper` samples them as the TUBE paper does. `left_to_right`,
            `confidence` and `margin` score that one unmasking order. `pseudo` gives the pseudo-log-likelihood.
        surrogate: a causal model with the same vocabulary, or its id or folder. The method `paper` uses its likelihood
            as the upper bound's tangent point, which otherwise costs half of the orders.
        window: the maximum number of tokens that the model reads at once. The default is its context length.
        stride: the number of new tokens that each later window of a long text scores. The default is half a window.
        mask_token_id: the id of the mask token. The default comes from the config or the tokenizer.
        keep_mask_logit: whether the mask token stays in the softmax. By default it does only if the model's authors
            keep it.
        attention: `full` if the model was trained as MDLM, or `block` if as BD3-LM. It is needed only if the checkpoint
            does not say.
        shift_logits: whether the logits at each position predict the next token, if the checkpoint does not say.
        batch_size: the maximum number of rows per forward pass. It affects speed and memory but not the result. The
            guided estimator ignores it and uses a fixed size.
        accelerator: an `Accelerator` whose processes share the work. Each of them must make the same call.
        progress: whether to show a progress bar.

    Returns:
        A `LikelihoodResult`. Its `lower` and `upper` bound the total log-likelihood in nats, and are equal if `exact`
            is true. It also holds perplexities, bits per byte and each text's score.

    Raises:
        TypeError: if `model` is not a model, or if the texts are neither all strings nor all lists of ids.
        ValueError: if an option is out of range or contradicts the model, if a text holds the mask token or an unknown
            id, or if the model has no likelihood of this kind.

    Example:
        ```python
        from hf_lmtools import log_likelihood

        texts = ["A dog runs in the park.", "The girl sings a song."]
        result = log_likelihood("answerdotai/ModernBERT-base", texts, block_size=4)
        assert result.exact and result.lower == result.upper  # A block of 4 tokens has only 15 states.
        print(result.perplexity_upper, [text.lower for text in result.texts])
        ```
    """
    settings, corpus = Settings(method, steps, budget, seed), ScoredCorpus(texts, prompts)
    check_counts(block_size=block_size, window=window, stride=stride, batch_size=batch_size)
    if surrogate is not None and method != "paper":
        raise ValueError(f'A `surrogate` was passed, but `method` is {method!r}. Pass `method="paper"` to use it.')
    device = None if accelerator is None else accelerator.device
    overrides = Overrides(attention, block_size, mask_token_id, shift_logits, keep_mask_logit)
    tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
    model = load_model(model, device, overrides, tokenizer)
    surrogate = None if surrogate is None else load_model(surrogate, device)
    if corpus.is_text:
        tokenizer = load_tokenizer(tokenizer, model)

    with in_eval_mode(model, surrogate):
        options: dict[str, Any] = {"batch_size": batch_size, "with_confidence": RULES.get(method) is not None}
        scored = ScoredModel(model, tokenizer, corpus.is_text, overrides, window, stride, **options)
        causal = None if surrogate is None else _causal_surrogate(surrogate, tokenizer, batch_size)
        scored_ids, caveats = _check_corpus(corpus, scored, settings, causal)
        signature, num_tokens = _signature(scored, settings, corpus, causal), sum(map(len, scored_ids))
        by_text = _score(corpus, scored, settings, causal, accelerator, signature, num_tokens * progress)

    total, byte_counts, scores = Tally(), corpus.byte_counts(), []
    for (tally, records), ids, num_bytes in zip(by_text, scored_ids, byte_counts, strict=True):
        total.add(tally)
        is_greedy = not tally.non_greedy_tokens if scored.network.with_confidence else None
        scores.append(TextScore.of(tally, len(ids), num_bytes, blocks=BlockScores(ids, records), is_greedy=is_greedy))
    for warning in (warnings := warnings_about(total, num_tokens)):
        if accelerator is None or accelerator.is_main_process:
            logger.warning(warning)
    return LikelihoodResult.of(
        total,
        num_tokens,
        sum(filter(None, byte_counts)) if corpus.is_text else None,
        texts=scores,
        signature=signature,
        warnings=warnings,
        caveats=caveats,
        is_likelihood=method != "pseudo" or scored.kind == CAUSAL,
        upper_is_trusted=not rests_on_few_samples(total),
        corpus_digest=corpus.digest(),
    )


def _causal_surrogate(model: Any, tokenizer: Any, batch_size: int | None) -> ScoredModel:
    overrides = Overrides(mask_token_id=getattr(tokenizer, "mask_token_id", None))
    scored = ScoredModel(model, tokenizer, False, overrides, batch_size=batch_size)
    if scored.kind != CAUSAL or not scored.prefix_ids:
        raise ValueError("The `surrogate` must be a causal LM with a `bos_token_id` and the model's own vocabulary.")
    return scored


def _check_corpus(
    corpus: ScoredCorpus, scored: ScoredModel, settings: Settings, surrogate: ScoredModel | None
) -> tuple[list[Ints], list[str]]:
    """Checks every text and block size before scoring starts. Returns each text's scored ids, and the caveats."""
    scored_ids, sizes, tokenizer = [], set(), scored.tokenizer
    unknown_id, has_unknown = getattr(tokenizer, "unk_token_id", None), False
    for number, text in enumerate(corpus.encoded(scored)):
        for model in filter(None, (scored, surrogate)):
            model.check_ids(text, number)
        scored_ids.append(text.ids[text.first :])
        has_unknown = has_unknown or (unknown_id is not None and unknown_id in scored_ids[-1])
        if scored.kind != CAUSAL:
            sizes |= {block.size for each in scored.layout.windows(text) for block in scored.layout.blocks(each)}
    if not any(map(len, scored_ids)):
        raise ValueError("The texts have no token to score. Pass longer ones.")
    for size in sorted(sizes, reverse=True):
        settings.estimator_for(size)

    is_uncased = corpus.is_text and tokenizer.tokenize("A") == tokenizer.tokenize("a")
    sees_length = scored.kind == FULL_ATTENTION and not scored.canvas_length
    caveats = {
        "It sees how long each text is, which a causal model does not.": sees_length,
        "Its tokenizer drops letter case, so it predicts less than the text holds.": is_uncased,
        "Its tokenizer does not know some of the text, so it predicts less than the text holds.": has_unknown,
        "It has no start token, so a text's first token is not scored.": scored.skips_first_token,
    }
    return scored_ids, [caveat for caveat, applies in caveats.items() if applies]


def _score(
    corpus: ScoredCorpus,
    scored: ScoredModel,
    settings: Settings,
    surrogate: ScoredModel | None,
    accelerator: Any,
    signature: str,
    tokens_in_bar: int,
) -> list[tuple[Tally, array]]:
    """Scores the corpus, and returns each text's tally and block records, merged over all processes."""
    rank, processes = (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)
    if processes > 1 and len(set(gather_object([(signature, corpus.digest())]))) > 1:
        raise ValueError("The processes were given different texts or settings. Pass the whole corpus to each.")
    texts = enumerate(corpus.encoded(scored))
    windows = ((number, window) for number, text in texts for window in scored.layout.windows(text))
    own = [(Tally(), array("d")) for _ in corpus.texts]
    with tqdm(total=tokens_in_bar // processes, unit=" tokens", disable=bool(rank) or not tokens_in_bar) as bar:
        for (number, block), tally in score_blocks(windows, scored, settings, surrogate, rank, processes):
            total, records = own[number]
            total.add(tally)
            records.extend(block_records(block, tally))
            bar.update(block.size)

    by_text, *other_shares = gather_object([own]) if processes > 1 else [own]
    for share in other_shares:
        for (total, records), (tally, more_records) in zip(by_text, share, strict=True):
            total.add(tally)
            records.extend(more_records)
    return by_text


def _signature(scored: ScoredModel, settings: Settings, corpus: ScoredCorpus, surrogate: ScoredModel | None) -> str:
    """Returns one string that lists every setting that affects the result."""

    def name(thing: Any) -> str:
        return getattr(thing, "name_or_path", "") or type(thing).__name__

    model, layout = scored.network.model, scored.layout
    dtype = str(getattr(model, "dtype", "any")).removeprefix("torch.")
    fields: dict[str, Any] = {"model": name(model), "kind": scored.kind, "dtype": dtype}
    fields |= {"tokenizer": name(scored.tokenizer) if corpus.is_text else "ids", "prompts": corpus.has_prompts}
    fields |= {"frame": scored.prefix_ids + scored.suffix_ids, "window": scored.window, "stride": layout.stride}
    if scored.kind != CAUSAL:
        mask = {"mask": scored.mask_id, "mask_logit": "kept" if scored.network.excluded_id is None else "removed"}
        fields |= {"block": layout.block_size or "text", **vars(settings), **mask}
    if scored.canvas_length:
        fields["canvas"] = scored.canvas_length
    if scored.shifts_logits:
        fields["logits"] = "shifted"
    if surrogate is not None:
        fields["surrogate"] = name(surrogate.network.model)
    return "|".join(f"{key}:{value}" for key, value in (fields | {"version": __version__}).items())
