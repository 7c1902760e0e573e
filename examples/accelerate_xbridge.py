"""Trains stage 1 of a bridge in a plain Accelerate loop, with gradient accumulation, on any number of devices.

Bring your own corpus/train.en, .de and .fr, with one sentence per line and the same sentences in each:

accelerate launch examples/accelerate_xbridge.py --translator facebook/nllb-200-distilled-600M \\
    --llm HuggingFaceTB/SmolLM2-135M-Instruct --data corpus/train --languages de fr --output_dir out
"""

import argparse
from itertools import islice

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from hf_lmtools import (
    TranslationRows,
    XBridgeCollator,
    XBridgeForConditionalGeneration,
    XBridgeProcessor,
    count_loss_items,
    read_corpus,
)


def train_epoch(accelerator, model, optimizer, loader, accumulation):
    model.train()
    batches = iter(loader)
    while group := list(islice(batches, accumulation)):
        # Each of the three losses is divided by its own count in the whole step, over all its batches and devices.
        counts = accelerator.reduce(count_loss_items(group), "sum")
        for batch in group:
            loss = model(**batch, num_items_in_batch=counts).loss
            # DDP averages the processes' gradients, but these partial losses must be summed.
            accelerator.backward(loss * accelerator.num_processes)
        optimizer.step()
        optimizer.zero_grad()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("translator", "llm", "data", "output_dir"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--languages", nargs="+", required=True)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--accumulation", type=int, default=2)
    args = parser.parse_args(argv)

    accelerator = Accelerator()
    set_seed(0)
    processor = XBridgeProcessor.from_backbones(args.translator, args.llm)
    rows = TranslationRows(read_corpus(args.data, args.languages))
    model = XBridgeForConditionalGeneration.from_backbones(args.translator, args.llm).set_stage(1)
    loader = DataLoader(rows, args.batch_size, shuffle=True, collate_fn=XBridgeCollator(processor))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    train_epoch(accelerator, *accelerator.prepare(model, optimizer, loader), args.accumulation)
    if accelerator.is_main_process:
        model.save_pretrained(args.output_dir)
        processor.save_pretrained(args.output_dir)


if __name__ == "__main__":
    main()
