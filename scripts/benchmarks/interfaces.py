"""One job through each interface that people call, on a trained bridge and real text."""

import contextlib
import functools
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import padded_bridge
import torch
from huggingface_hub import constants
from timing import DEVICE, Case, Measurement, timed, timed_training
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoProcessor, pipeline

import hf_lmtools
from hf_lmtools.likelihood.subjects import load_model
from hf_lmtools.nn.ragged import batches_by_length
from hf_lmtools_command import main as command

BATCH, SYNTHESIS_BATCH, TRAINING_BATCH, TRAINING_STEPS = 32, 64, 16, 8
SENTENCES, WARM_UP = 500, 2
TRANSLATING = {"src_lang": "de", "task": "translate", "route": "mappings"}
LANGUAGES = ["fr", "cs", "de"]


class Jobs:
    """Each job takes a corpus. Loading is timed only where the interface cannot do without it."""

    def __init__(self, bridge: str, data: str) -> None:
        self.bridge, self.data = bridge, data

    @functools.cached_property
    def pipe(self) -> Any:
        return pipeline("xbridge", model=self.bridge)

    @functools.cached_property
    def folder(self) -> tempfile.TemporaryDirectory:
        return tempfile.TemporaryDirectory()

    def corpus(self, count: int) -> Any:
        return hf_lmtools.read_corpus(self.data, ["de", "fr"]).select(range(count))

    def rate(self, job: str, count: int, unit: str = "sentences", **options: Any) -> Measurement:
        work: Callable[[Any], object] = partial(getattr(self, job), **options)
        return timed(partial(work, self.corpus(WARM_UP)), partial(work, self.corpus(count))).measurement(count, unit)

    def run_command(self, texts: list[str], *words: str) -> None:
        (path := Path(self.folder.name) / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            assert command([word.replace("FILE", str(path)) for word in words]) == 0

    def by_padded_model(self, corpus: Any, languages: list[str]) -> None:
        model, processor, texts = self.pipe.model, self.pipe.processor, corpus.sources["de"]
        with padded_bridge.stock_attention(model):
            for start in range(0, len(texts), BATCH):
                batch = processor(texts[start : start + BATCH], "de", tgt_langs=languages).to(DEVICE)
                limit = 3 * batch["input_ids"].shape[1] + 16  # the package's own
                ids = padded_bridge.generate(model, batch, limit, {"max_new_tokens": limit})
                processor.batch_decode(ids, skip_special_tokens=True)

    def by_model(self, corpus: Any, languages: list[str]) -> None:
        model, processor, texts = self.pipe.model, self.pipe.processor, corpus.sources["de"]
        for indices in batches_by_length(texts, BATCH):
            batch = processor([texts[index] for index in indices], "de", tgt_langs=languages).to(DEVICE)
            ids = model.generate(**batch, max_new_tokens=3 * batch["input_ids"].shape[1] + 16)
            processor.batch_decode(ids, skip_special_tokens=True)

    def by_pipeline(self, corpus: Any, languages: list[str]) -> None:
        self.pipe(corpus.sources["de"], tgt_langs=languages, **TRANSLATING)

    def by_command(self, corpus: Any, languages: list[str]) -> None:
        flags = ["--src_lang=de", f"--tgt_lang={','.join(languages)}", "--task=translate", "--route=mappings"]
        self.run_command(corpus.sources["de"], "generate", f"--model={self.bridge}", "--input=FILE", *flags)

    def document(self, corpus: Any) -> None:
        (answer,) = self.pipe("\n\n".join(corpus.sources["de"]), tgt_lang="fr", **TRANSLATING)
        assert answer["generated_text"].count("\n\n") == len(corpus) - 1

    def first_segment(self, count: int) -> Measurement:
        text = "\n\n".join(self.corpus(count).sources["de"])
        with contextlib.closing(self.pipe.stream(text, tgt_lang="fr", **TRANSLATING)) as stream:
            watch = timed(partial(self.document, self.corpus(WARM_UP)), partial(next, stream))
        return watch.measurement(count, "sentences")

    def stock_synthesis(self, corpus: Any) -> None:
        translator, tokenizer = self.pipe.model.translator, self.pipe.processor.translator_tokenizer
        tokenizer.src_lang, code = "eng_Latn", tokenizer.convert_tokens_to_ids("deu_Latn")
        with padded_bridge.stock_attention(self.pipe.model):
            for start in range(0, len(corpus), SYNTHESIS_BATCH):
                inputs = tokenizer(corpus.english[start : start + SYNTHESIS_BATCH], padding=True, return_tensors="pt")
                settings = {"max_length": 3 * inputs["input_ids"].shape[1] + 16, "num_beams": 1}
                tokenizer.batch_decode(translator.generate(**inputs.to(DEVICE), forced_bos_token_id=code, **settings))

    def synthesis(self, corpus: Any) -> None:
        constants.HF_ASSETS_CACHE = self.folder.name  # nothing is cached there yet
        hf_lmtools.complete_corpus(corpus.only([]), ["de"], self.pipe.model, self.pipe.processor)

    @functools.cached_property
    def scorer(self) -> tuple[Any, Any]:
        name = self.pipe.model.config.backbones["llm"]["name"]
        return load_model(name), self.pipe.processor.tokenizer

    def score(self, corpus: Any) -> None:
        hf_lmtools.log_likelihood(self.scorer[0], corpus.english, self.scorer[1])

    def score_by_evaluate(self, corpus: Any) -> None:
        import evaluate

        metric = evaluate.load(hf_lmtools.metric_path("tube"))
        metric.compute(predictions=corpus.english, model=self.scorer[0], tokenizer=self.scorer[1])

    def score_by_command(self, corpus: Any) -> None:
        self.run_command(corpus.english, "eval", "likelihood", f"--model={self.scorer[0].name_or_path}", "--data=FILE")

    def train(self, through_trainer: bool) -> Measurement:
        """From rows of text on one side, and from batches made beforehand on the other."""
        model, processor = self.pipe.model.set_stage(1).train(), self.pipe.processor
        rows = hf_lmtools.TranslationRows(self.corpus(TRAINING_BATCH * TRAINING_STEPS // 2))

        def make_trainer(shared: dict[str, Any]) -> Any:
            args = hf_lmtools.XBridgeTrainingArguments(**shared, per_device_train_batch_size=TRAINING_BATCH)
            return hf_lmtools.XBridgeTrainer(model, args, train_dataset=rows, processing_class=processor)

        if through_trainer:  # the second epoch is timed, which has the same rows
            return timed_training(make_trainer, TRAINING_STEPS, TRAINING_STEPS).measurement(len(rows), "examples")
        collator = hf_lmtools.XBridgeCollator(processor)
        batches = list(torch.utils.data.DataLoader(rows, TRAINING_BATCH, shuffle=True, collate_fn=collator))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-5, fused=True)

        def epoch() -> None:
            for batch in batches:
                model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return timed(epoch, epoch).measurement(len(rows), "examples")

    def load_backbones(self, corpus: Any) -> None:
        records = self.pipe.model.config.backbones
        for role, auto in {"llm": AutoModelForCausalLM, "translator": AutoModelForSeq2SeqLM}.items():
            auto.from_pretrained(records[role]["name"], dtype=getattr(self.pipe.model, role).dtype).to(DEVICE)
            AutoProcessor.from_pretrained(records[role]["name"])

    def load(self, corpus: Any) -> None:
        AutoModel.from_pretrained(self.bridge).to(DEVICE)
        AutoProcessor.from_pretrained(self.bridge)

    def save(self, corpus: Any) -> None:
        self.pipe.save_pretrained(self.folder.name)

    def python(self, corpus: Any, code: str) -> None:
        subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def cases(args: Any) -> Iterator[Case]:
    jobs = Jobs(args.bridge, args.data)

    def sized(name: str, job: str, baseline: str | None, count: int = SENTENCES, **options: Any) -> Case:
        full, tenth = (partial(jobs.rate, job, size, **options) for size in (count, count // 10))
        return Case(name, full, baseline, tenth)

    def once(name: str, job: str, baseline: str | None = None, **options: Any) -> Case:
        return Case(name, partial(jobs.rate, job, 1, "calls", **options), baseline)

    for label, languages in {"translate": LANGUAGES[:1], "translate into three": LANGUAGES}.items():
        yield sized(padded := f"{label}: padded", "by_padded_model", None, languages=languages)
        yield sized(direct := f"{label}: model", "by_model", padded, languages=languages)
        for interface in ("pipeline", "command")[: 2 if len(languages) == 1 else 1]:
            yield sized(f"{label}: {interface}", f"by_{interface}", direct, languages=languages)
    yield sized(whole := "50 paragraphs: all", "document", None, 50)
    yield Case(
        "50 paragraphs: the first segment", partial(jobs.first_segment, 50), whole, partial(jobs.first_segment, 5)
    )
    yield sized(stock := "synthesis: stock generate", "stock_synthesis", None, 1000)
    yield sized("synthesis", "synthesis", stock, 1000)
    yield Case(direct := "stage 1: own loop", partial(jobs.train, False))
    yield Case("stage 1: XBridgeTrainer", partial(jobs.train, True), direct)
    yield sized(direct := "the LLM's likelihood: call", "score", None)
    for interface in ("evaluate", "command"):
        yield sized(f"the LLM's likelihood: {interface}", f"score_by_{interface}", direct)
    yield once(stock := "load: the backbones alone", "load_backbones")
    yield once("load", "load", stock)
    yield once("save", "save")
    yield once(stock := "import: Transformers", "python", code="from transformers import LlamaModel, pipeline")
    yield once("import", "python", stock, code="import hf_lmtools")
    yield once("--help", "python", code="import hf_lmtools_command as command; command.main(['--help'])")
