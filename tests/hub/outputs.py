"""Loads each model class as a stranger would, and runs it. Imports nothing of the package."""

import re

import torch
import transformers

AUTO_CLASSES = {
    "XBridgeForConditionalGeneration": "AutoModel",
    "LMToolsModel": "AutoModel",
    "LMToolsForCausalLM": "AutoModelForCausalLM",
    "LMToolsForMaskedLM": "AutoModelForMaskedLM",
    "LMToolsForBlockDiffusion": "AutoModelForMaskedLM",
    "LMToolsForSequenceClassification": "AutoModelForSequenceClassification",
}
BRIDGE = "XBridgeForConditionalGeneration"
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def load(name, source, trust_remote_code=None, **options):
    """The model and, for a bridge, its processor."""
    trust = {"trust_remote_code": trust_remote_code}
    model = getattr(transformers, AUTO_CLASSES[name]).from_pretrained(source, **trust, **options)
    assert type(model).__name__ == name
    return (model, transformers.AutoProcessor.from_pretrained(source, **trust)) if name == BRIDGE else (model,)


@torch.no_grad()
def outputs(model, processor=None):
    if processor is not None:
        sides = {"english": ["It rains. He reads."], "text_target": ["Il pleut. Il lit."]}
        batch = processor(["Es regnet. Er liest."], "German", "fr", **sides)
        answer = model.generate(**batch, max_new_tokens=4, return_dict_in_generate=True)
        return {**model(**batch), **answer}
    found = {"output": model(IDS)[0]}
    if type(model).__name__ in ("LMToolsForCausalLM", "LMToolsForBlockDiffusion"):
        order = {"order": "confidence"} if model.objective == "block_diffusion" else {}
        found["generated"] = model.generate(IDS, max_new_tokens=5, do_sample=False, **order)
    return found


def snippets(markdown):
    return re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
