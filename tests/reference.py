"""The paper's losses written the slow and obvious way: padded rows, full logits, every layer, Python loops."""

import copy

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence


def block(module, states, extra=0):
    normed = states * torch.rsqrt(states.square().mean(-1, keepdim=True) + 1e-6) * module.norm.weight
    return module.down(F.silu(module.up(normed) + extra))


def prompt_embeds(model, batch, row):
    reader = model.translator.get_encoder() if model.encoder is None else model.encoder
    mapping, embed = model.encoder_mapping, model.llm.get_input_embeddings()
    sentences = numbered(batch["input_ids"][row], batch["sentence_ids"][row])
    mapped = block(mapping.block, torch.cat([reader(input_ids=ids[None]).last_hidden_state[0] for ids in sentences]))
    ids, types = (
        batch[f"prompt_{name}"][row][batch["prompt_attention_mask"][row] == 1] for name in ("ids", "token_types")
    )
    slots = (types == 1).nonzero()[:, 0]
    before = list(embed(ids[: slots[0]]))
    template = [place for place in range(slots[0]) if types[place] == 0]
    if mapping.prompt_offsets is not None:
        for place, offset in zip(reversed(template), reversed(mapping.prompt_offsets), strict=False):
            before[place] = before[place] + offset * 150 * mapping.scale
    after = embed(ids[slots[-1] + 1 :])
    return torch.stack([*before, *mapped * mapping.scale, mapping.boundary * mapping.scale, *after])


def numbered(ids, numbers):
    return [ids[numbers == number] for number in range(1, int(numbers.max()) + 1)]


def segments(batch, states, answers):
    """Each segment's row, LLM states and ids, target, and English for the translator."""
    for row, answer in enumerate(answers):
        spans = batch["segment_spans"][row].tolist() if "segment_spans" in batch else [(0, len(answer) - 1)]
        numbers = batch["target_segments"][row] if "segment_spans" in batch else batch["target_ids"][row] != -100
        english = numbered(
            batch["english_ids"][row], batch.get("english_segments", batch["english_attention_mask"])[row]
        )
        for (start, end), *sides in zip(spans, numbered(batch["target_ids"][row], numbers), english, strict=False):
            yield row, states[row][start : end + 1], torch.cat([answer[start:end], answer[-1:]]), *sides


def llm_pass(model, batch):
    """Returns each row's logits and states at the positions that predict its answer, and the answers."""
    answers = [labels[labels != -100] for labels in batch.get("shift_labels", batch["labels"])]
    prompts = [prompt_embeds(model, batch, row) for row in range(len(answers))]
    embed = model.llm.get_input_embeddings()
    rows = [torch.cat([prompt, embed(answer)]) for prompt, answer in zip(prompts, answers, strict=True)]
    mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True)
    output = model.llm(
        inputs_embeds=pad_sequence(rows, batch_first=True), attention_mask=mask, output_hidden_states=True
    )
    spans = [(index, slice(len(prompts[index]) - 1, len(row) - 1)) for index, row in enumerate(rows)]
    states = output.hidden_states[model.config.llm_layer]
    return [output.logits[span] for span in spans], [states[span] for span in spans], answers


def translator_with_trained_cross_attention(model):
    translator = copy.deepcopy(model.translator)
    modules = iter(model.cross_attention)
    if translator.config.model_type == "t5":
        for layer in translator.decoder.block:
            layer.layer[1] = next(modules)
    else:
        for layer in translator.model.decoder.layers:
            layer.encoder_attn, layer.encoder_attn_layer_norm = next(modules), next(modules)
    return translator


def losses(model, batch):
    logits, states, answers = llm_pass(model, batch)
    result = {"llm_loss": F.cross_entropy(torch.cat(logits), torch.cat(answers))}
    if model.decoder_mapping is None:
        return result

    translator, mapping = translator_with_trained_cross_attention(model), model.decoder_mapping
    encoder = model.translator.get_encoder()
    target_logits, targets, costs = [], [], []
    for row, seen, answer, target, english_ids in segments(batch, states, answers):
        chosen = 0
        if mapping.token is not None:
            embeds = model.llm.get_input_embeddings()(answer)
            chosen = mapping.token(embeds * torch.rsqrt(embeds.square().mean(-1, keepdim=True) + 1e-6))
        mapped = block(mapping.second, block(mapping.first, seen, chosen))

        marker = batch["tgt_lang_ids"][row, 0][batch["tgt_lang_mask"][row, 0] == 1]
        if translator.config.model_type == "t5":
            memory, start = torch.cat([encoder(input_ids=marker[None]).last_hidden_state[0], mapped]), [0]
        else:
            memory, start = mapped, [2, *marker.tolist()]
        written = torch.tensor([start + target.tolist()])
        output = translator(encoder_outputs=(memory[None],), decoder_input_ids=written)
        target_logits.append(output.logits[0, len(start) - 1 : -1])
        targets.append(target)

        read = torch.cat([marker, english_ids]) if translator.config.model_type == "t5" else english_ids
        english = encoder(input_ids=read[None]).last_hidden_state[0, -len(english_ids) :]
        cost = 1 - F.cosine_similarity(english[:, None], mapped[None], dim=-1)
        costs.append((cost.min(1).values * english.norm(dim=-1)).sum() / english.norm(dim=-1).sum())
    result["decoder_loss"] = F.cross_entropy(torch.cat(target_logits), torch.cat(targets))
    result["transport_loss"] = torch.stack(costs).mean()
    return result


def stage_losses(model, batch, stage):
    weights = {
        1: {"llm_loss": 1, "decoder_loss": 1, "transport_loss": 6},
        2: {"llm_loss": 1},
        3: {"decoder_loss": 1, "transport_loss": 6},
    }[stage]
    used = {name: value for name, value in losses(model, batch).items() if name in weights}
    return {"loss": sum(weights[name] * value for name, value in used.items()), **used}
