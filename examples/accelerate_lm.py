"""Trains a small model in a plain Accelerate loop, with gradient accumulation, on any number of devices.

Bring your own text.txt, with one document per line:

accelerate launch --mixed_precision bf16 examples/accelerate_lm.py --data text.txt --output_dir out
"""

import argparse
from itertools import islice

from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, get_linear_schedule_with_warmup

from hf_lmtools import LMToolsConfig, MuonAdamW, PackedText, ShuffledPasses, read_documents, tokenizer_for


def train(accelerator, model, optimizer, loader, schedule, accumulation):
    model.train()
    batches = iter(loader)
    while group := list(islice(batches, accumulation)):
        # The loss is divided by the number of targets in the whole step, over all its batches and devices.
        targets = accelerator.reduce(sum((batch["labels"] != -100).sum() for batch in group), "sum")
        for batch in group:
            loss = model(**batch, num_items_in_batch=targets).loss
            # DDP averages the processes' gradients, but these partial losses must be summed.
            accelerator.backward(loss * accelerator.num_processes)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--objective", choices=["causal", "masked", "block_diffusion"], default="causal")
    for name, default in {"steps": 500, "batch_size": 8, "accumulation": 2, "sequence_length": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)

    accelerator, documents = Accelerator(), read_documents(args.data)
    tokenizer = tokenizer_for(args.objective, documents)
    shape = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "block_size": 8}
    config = LMToolsConfig.for_tokenizer(tokenizer, objective=args.objective, **shape)
    set_seed(0, device_specific=True)  # Each process draws its own noise, and DDP copies the first one's weights.
    model = (AutoModelForCausalLM if args.objective == "causal" else AutoModelForMaskedLM).from_config(config)

    text = PackedText(documents, tokenizer, config, args.sequence_length)
    rows = ShuffledPasses(text, args.steps * args.accumulation * args.batch_size * accelerator.num_processes)
    optimizer = MuonAdamW(model)
    schedule = get_linear_schedule_with_warmup(optimizer, args.steps // 50, args.steps)
    prepared = accelerator.prepare(model, optimizer, DataLoader(rows, args.batch_size))
    train(accelerator, *prepared, schedule, args.accumulation)
    if accelerator.is_main_process:
        model.save_pretrained(args.output_dir)
        tokenizer.save_pretrained(args.output_dir)


if __name__ == "__main__":
    main()
