"""Run by `test_round_trip.py` in a fresh process: loads what is on the Hub, saves it, and loads that again."""

import importlib
import sys
from pathlib import Path

folder, has_package = Path(sys.argv[1]), sys.argv[2] == "with"
if has_package:
    importlib.import_module("hf_lmtools")
else:  # importing any of these now fails
    sys.modules.update(
        dict.fromkeys(["hf_lmtools", "accelerate", "babel", "datasets", "evaluate", "peft", "py3langid"])
    )


def main():
    import torch
    from huggingface_hub import RepoCard
    from outputs import AUTO_CLASSES, BRIDGE, load, outputs, snippets
    from transformers import AutoProcessor, pipeline

    found, trust = {}, None if has_package else True
    for name in AUTO_CLASSES:
        parts = load(name, f"owner/{name}", trust)
        assert type(parts[0]).__module__.startswith("hf_lmtools" if has_package else "transformers_modules")
        for part in parts:
            part.save_pretrained(folder / name)
        found[name] = [outputs(*parts), outputs(*load(name, folder / name, trust))]
        for snippet in snippets(RepoCard.load(f"owner/{name}").text):
            if has_package or "hf_lmtools" not in snippet:
                exec(snippet, {})
    if has_package:
        import evaluate

        found["pipeline"] = pipeline("xbridge", model=f"owner/{BRIDGE}")("Es regnet.", **PIPELINE_OPTIONS)
        found["metric"] = evaluate.load("owner/my-tube").compute(
            predictions=[[3, 1, 4]], model="owner/LMToolsForCausalLM"
        )
    else:
        found["refusals"] = [
            refusal(lambda: AutoProcessor.from_pretrained(f"owner/{BRIDGE}", trust_remote_code=False)),
            refusal(lambda: parts[0].push_to_hub("owner/copy")),
        ]
    torch.save(found, folder / "found.pt")


def refusal(action):
    try:
        action()
    except (ValueError, ImportError) as error:
        return str(error)


PIPELINE_OPTIONS = {"src_lang": "de", "tgt_lang": "fr", "route": "mappings", "max_new_tokens": 4}
main()
