"""`log_likelihood`, the one function behind the metric, the callback and the command."""

import logging
from array import array
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from .._version import __version__
from ..models.foreign.conventions import Stated
from ..runtime.attention import attention_for_any_shape
from .batching import score_parts
from .block_scores import BlockScores, figures_of
from .corpus import ScoredCorpus
from .estimates import Tally
from .exact import RULES
from .lattice import Ints
from .loading import load_model, load_tokenizer
from .result import LikelihoodResult, TextScore, rests_on_few_draws, warnings_about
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
    """The log-likelihood of texts: exact where that fits the budget, and otherwise a bracket around it.

    Args:
        model: a causal, masked or block diffusion LM, its id or folder, or a callable from ids to a denoiser's logits.
        texts: strings, or lists of token ids, all of which are scored.
        tokenizer: or its id or folder. By default the model's own.
        prompts: shown before each text and not scored. One string serves all.
        block_size: tokens that are revealed in any order before the next ones. By default a block diffusion model's
            own, and otherwise the whole text.
        steps: scores diffusion in this many steps a block; by default, the model that reveals one token at a time.
        budget: the most network evaluations a block. `2^n - 1` make a block of `n` tokens exact.
        seed: for the sampled orders.
        method: auto is exact if it can be and else the tightest bracket. orders always samples uniform orders, and
            paper does so as TUBE's paper does. left_to_right, confidence and margin score that fixed order instead.
            pseudo is the pseudo-log-likelihood.
        surrogate: for the method paper, a causal model over the same tokens, in place of half the orders.
        window: the most tokens that the model reads at once; by default its context.
        stride: how many tokens of a longer text each later window scores; by default half of it.
        mask_token_id: by default the config's or the tokenizer's.
        keep_mask_logit: leaves the mask token in the softmax. By default only where the model's authors do.
        attention: full or block, for a checkpoint that does not say whether it was trained as MDLM or as BD3-LM.
        shift_logits: whether a position's logits are of the next token, for a model that does not say.
        batch_size: the most rows in a network call. It changes the speed and the memory, not the result; guided
            blocks keep to calls of a fixed size.
        accelerator: shares the work between its processes, each of which must make this same call.
        progress: shows a bar.
    """
    settings, corpus = Settings(method, steps, budget, seed), ScoredCorpus(texts, prompts)
    check_counts(block_size=block_size, window=window, stride=stride, batch_size=batch_size)
    if surrogate is not None and method != "paper":
        raise ValueError('Only the paper\'s estimator takes a `surrogate`. Pass `method="paper"` too.')
    device = None if accelerator is None else accelerator.device
    stated = Stated(attention, block_size, mask_token_id, shift_logits, keep_mask_logit)
    tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
    model = load_model(model, device, stated, tokenizer)
    surrogate = None if surrogate is None else load_model(surrogate, device)
    if corpus.is_text:
        tokenizer = load_tokenizer(tokenizer, model)

    with in_eval_mode(model, surrogate):
        running: dict[str, Any] = {"batch_size": batch_size, "with_confidence": RULES.get(method) is not None}
        subject = ScoredModel.of(model, tokenizer, corpus.is_text, stated, window, stride, **running)
        helper = None if surrogate is None else _causal_surrogate(surrogate, tokenizer, batch_size)
        scored_ids, caveats = _survey(corpus, subject, settings, helper)
        signature, num_tokens = _signature(subject, settings, corpus, helper), sum(map(len, scored_ids))
        by_text = _score(corpus, subject, settings, helper, accelerator, signature, num_tokens * progress)

    total, byte_counts, scores = Tally(), corpus.byte_counts(), []
    for (tally, figures), ids, num_bytes in zip(by_text, scored_ids, byte_counts, strict=True):
        total.add(tally)
        is_greedy = not tally.surprises if subject.network.with_confidence else None
        scores.append(TextScore.of(tally, len(ids), num_bytes, blocks=BlockScores(ids, figures), is_greedy=is_greedy))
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
        is_likelihood=method != "pseudo" or subject.kind == CAUSAL,
        upper_is_trusted=not rests_on_few_draws(total),
        corpus_digest=corpus.digest(),
    )


def _causal_surrogate(model: Any, tokenizer: Any, batch_size: int | None) -> ScoredModel:
    stated = Stated(mask_token_id=getattr(tokenizer, "mask_token_id", None))
    subject = ScoredModel.of(model, tokenizer, False, stated, batch_size=batch_size)
    if subject.kind != CAUSAL or not subject.before:
        raise ValueError("The `surrogate` must be a causal LM with a `bos_token_id`, over the model's own tokens.")
    return subject


def _survey(
    corpus: ScoredCorpus, subject: ScoredModel, settings: Settings, surrogate: ScoredModel | None
) -> tuple[list[Ints], list[str]]:
    """Finds any fault before the work begins. Returns each text's scored tokens, and the caveats."""
    scored_ids, sizes, tokenizer = [], set(), subject.tokenizer
    unknown_id, has_unknown = getattr(tokenizer, "unk_token_id", None), False
    for number, text in enumerate(corpus.encoded(subject)):
        for reader in filter(None, (subject, surrogate)):
            reader.check_ids(text, number)
        scored_ids.append(text.ids[text.first :])
        has_unknown = has_unknown or (unknown_id is not None and unknown_id in scored_ids[-1])
        if subject.kind != CAUSAL:
            sizes |= {block.size for each in subject.layout.windows(text) for block in subject.layout.blocks(each)}
    if not any(map(len, scored_ids)):
        raise ValueError("The texts have no token to score. Pass longer ones.")
    for size in sorted(sizes, reverse=True):
        settings.estimator_for(size)

    is_uncased = corpus.is_text and tokenizer.tokenize("A") == tokenizer.tokenize("a")
    caveats = {
        "It sees how long each text is, which a causal model does not.": subject.kind == FULL_ATTENTION
        and not subject.canvas_length,
        "Its tokenizer drops letter case, so it predicts less than the text holds.": is_uncased,
        "Its tokenizer does not know some of the text, so it predicts less than the text holds.": has_unknown,
        "It has no start token, so a text's first token is not scored.": subject.kind == CAUSAL and not subject.before,
    }
    return scored_ids, [caveat for caveat, applies in caveats.items() if applies]


def _score(
    corpus: ScoredCorpus,
    subject: ScoredModel,
    settings: Settings,
    surrogate: ScoredModel | None,
    accelerator: Any,
    signature: str,
    tokens_in_bar: int,
) -> list[tuple[Tally, array]]:
    """Each text's tally and its blocks' figures, over all processes."""
    rank, processes = (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)
    if processes > 1 and len(set(gather_object([(signature, corpus.digest())]))) > 1:
        raise ValueError("The processes were given different texts or settings. Pass the whole corpus to each.")
    windows = (
        (number, each) for number, text in enumerate(corpus.encoded(subject)) for each in subject.layout.windows(text)
    )
    own = [(Tally(), array("d")) for _ in corpus.texts]
    with tqdm(total=tokens_in_bar // processes, unit=" tokens", disable=bool(rank) or not tokens_in_bar) as bar:
        for (number, block), tally in score_parts(windows, subject, settings, surrogate, rank, processes):
            total, figures = own[number]
            total.add(tally)
            figures.extend(figures_of(block, tally))
            bar.update(block.size)

    by_text, *other_shares = gather_object([own]) if processes > 1 else [own]
    for share in other_shares:
        for (total, figures), (tally, more_figures) in zip(by_text, share, strict=True):
            total.add(tally)
            figures.extend(more_figures)
    return by_text


def _signature(subject: ScoredModel, settings: Settings, corpus: ScoredCorpus, surrogate: ScoredModel | None) -> str:
    def name(thing: Any) -> str:
        return getattr(thing, "name_or_path", "") or type(thing).__name__

    model, layout = subject.network.model, subject.layout
    fields: dict[str, Any] = {
        "model": name(model),
        "kind": subject.kind,
        "dtype": str(getattr(model, "dtype", "any")).removeprefix("torch."),
    }
    fields |= {"tokenizer": name(subject.tokenizer) if corpus.is_text else "ids", "prompts": corpus.has_prompts}
    fields |= {"frame": subject.before + subject.after, "window": subject.window, "stride": layout.stride}
    if subject.kind != CAUSAL:
        mask = {"mask": subject.mask_id, "mask_logit": "kept" if subject.network.barred_id is None else "removed"}
        fields |= {"block": layout.block_size or "text", **vars(settings), **mask}
    if subject.canvas_length:
        fields["canvas"] = subject.canvas_length
    if subject.shifts_logits:
        fields["logits"] = "shifted"
    if surrogate is not None:
        fields["surrogate"] = name(surrogate.network.model)
    return "|".join(f"{key}:{value}" for key, value in (fields | {"version": __version__}).items())
