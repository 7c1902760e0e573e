"""Run by `test_pitfalls.py` on two processes."""

import json
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator

from hf_lmtools import log_likelihood
from tests.models.lmtools.helpers import make_model, random_ids

TEXTS = [random_ids(length, seed=length).tolist() for length in (300, 1, 20)]


def score(**options):
    return log_likelihood(make_model("block_diffusion", block_size=8), TEXTS, budget=128, **options)


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True)
    result = score(accelerator=accelerator).to_dict(per_text=True)
    (Path(sys.argv[1]) / f"rank{accelerator.process_index}.json").write_text(json.dumps(result))
    with pytest.raises(ValueError, match="different texts or settings"):
        score(accelerator=accelerator, seed=accelerator.process_index)
    accelerator.end_training()
