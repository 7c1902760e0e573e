"""Holds the jobs of the `interfaces` suite: each use of a bridge, through each interface that offers it."""

import contextlib
import functools
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import padded_bridge
import torch
from huggingface_hub import constants
from limits import Work, head_of, weights_in
from timing import DEVICE, ON_GPU, Measurement, run_command, timed, timed_training
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoProcessor, pipeline
from xbridge import generation_work, training_work, writing

import hf_lmtools
from hf_lmtools.likelihood.loading import load_model
from hf_lmtools.models.common.loading import fast_dtype
from hf_lmtools.runtime.batching import batches_by_length

BATCH, SYNTHESIS_BATCH, TRAINING_BATCH = (512, 512, 32) if ON_GPU else (64, 256, 16)
PADDED_BATCH = 512 if ON_GPU else 32  # on a CPU, more padded rows only take more memory
TRAINING_STEPS, WARM_UP, RANDOM_TOKENS = 8, 2, 24
TRANSLATING = {"src_lang": "de", "task": "translate", "route": "mappings"}


class Jobs:
    """Each job takes a corpus, and may return a function that counts its needed work."""

    def __init__(self, bridge: str, data: str, is_random: bool) -> None:
        self.bridge, self.data = bridge, data
        # Random weights never end a text, so all interfaces are given one length.
        self.limit = {"max_new_tokens": RANDOM_TOKENS} if is_random else {}
        # All their sentences would also fail the checks, and be translated a second time.
        self.translating = TRANSLATING | ({"repair": False} if is_random else {})

    @functools.cached_property
    def pipe(self) -> Any:
        pipe = pipeline("xbridge", model=self.bridge)
        pipe.model.compiling.enabled = False  # Otherwise earlier cases' training would make later ones compile.
        return pipe

    @functools.cached_property
    def scorer(self) -> tuple[Any, Any]:
        return load_model(self.backbones["llm"]), AutoProcessor.from_pretrained(self.backbones["llm"])

    @functools.cached_property
    def backbones(self) -> dict[str, str]:
        records = json.loads(Path(self.bridge, "config.json").read_text())["backbones"]
        return {role: record["name"] for role, record in records.items()}

    def unload(self) -> None:
        for name in ("pipe", "scorer"):
            vars(self).pop(name, None)

    def corpus(self, count: int) -> Any:
        return hf_lmtools.read_corpus(self.data, ["de", "fr"]).select(range(count))

    def rate(self, job: str, count: int, unit: str = "sentences", loads: bool = False, **options: Any) -> Measurement:
        """Times a job on `count` sentences. With `loads`, it starts with no model in memory."""
        work, corpus, counts = partial(getattr(self, job), **options), self.corpus(count), []

        def warm_up() -> None:
            if not (loads and ON_GPU):  # where earlier cases ran in this process
                work(self.corpus(WARM_UP))
            if loads:
                self.unload()

        with tempfile.TemporaryDirectory() as folder:
            self.folder = Path(folder)
            watch = timed(warm_up, lambda: counts.append(work(corpus)))
        return watch.measurement(count, unit, *(counts[-1] or list)())

    def file_of(self, texts: list[str], name: str = "texts.txt") -> Path:
        (self.folder / name).write_text("\n".join(texts), encoding="utf-8")
        return self.folder / name

    def limit_for(self, batch: Any) -> dict[str, int]:
        return self.limit or {"max_new_tokens": 3 * batch["input_ids"].shape[1] + 16}  # the package's own

    def by_padded_model(self, corpus: Any, languages: list[str]) -> None:
        model, processor, texts = self.pipe.model, self.pipe.processor, corpus.sources["de"]
        with padded_bridge.stock_attention(model):
            for start in range(0, len(texts), PADDED_BATCH):
                batch = processor(texts[start : start + PADDED_BATCH], "de", tgt_langs=languages).to(DEVICE)
                limit = self.limit_for(batch)
                ids = padded_bridge.generate(model, batch, limit["max_new_tokens"], limit)
                processor.batch_decode(ids, skip_special_tokens=True)

    def by_model(self, corpus: Any, languages: list[str]) -> Any:
        model, processor, texts, made = self.pipe.model, self.pipe.processor, corpus.sources["de"], []
        for indices in batches_by_length(texts, BATCH):
            batch = processor([texts[index] for index in indices], "de", tgt_langs=languages).to(DEVICE)
            settings = self.limit_for(batch) | {"decoder_kwargs": self.limit, "return_dict_in_generate": True}
            output = model.generate(**batch, **settings)
            processor.batch_decode(output.sequences, skip_special_tokens=True)
            made.append((batch, output.english_mask, output.sequences[:, 2:] != model.translator.config.pad_token_id))
        return lambda: [work for each in made for work in generation_work(model, *each)]

    def by_pipeline(self, corpus: Any, languages: list[str]) -> None:
        self.pipe(
            corpus.sources["de"], tgt_langs=languages, **self.translating, **self.limit, decoder_kwargs=self.limit
        )

    def by_command(self, corpus: Any, languages: list[str]) -> None:
        files = {"model": self.bridge, "input": self.file_of(corpus.sources["de"])}
        run_command(
            "generate", **files, tgt_lang=",".join(languages), **self.translating, **self.limit, decoder=self.limit
        )

    def by_evaluation(self, corpus: Any, languages: list[str]) -> None:
        flags = {"model": self.bridge, "data": self.data, "max_rows": len(corpus), "decoder": self.limit, **self.limit}
        run_command("eval", "xbridge", "--systems", "mappings", "--languages", f"de:{languages[0]}", **flags)

    def document(self, corpus: Any) -> None:
        (answer,) = self.pipe(**self.paragraphs(corpus, "texts"))
        assert answer["generated_text"].count("\n\n") == len(corpus) - 1

    def paragraphs(self, corpus: Any, argument: str) -> dict[str, Any]:
        options = {"tgt_lang": "fr", "decoder_kwargs": self.limit, **self.limit, **self.translating}
        return {argument: "\n\n".join(corpus.sources["de"]), **options}

    def first_segment(self, count: int) -> Measurement:
        with contextlib.closing(self.pipe.stream(**self.paragraphs(self.corpus(count), "text"))) as stream:
            watch = timed(partial(self.document, self.corpus(WARM_UP)), partial(next, stream))
        return watch.measurement(count, "sentences")

    def stock_synthesis(self, corpus: Any) -> Any:
        translator, tokenizer, made = self.pipe.model.translator, self.pipe.processor.translator_tokenizer, []
        tokenizer.src_lang, code = "eng_Latn", tokenizer.convert_tokens_to_ids("deu_Latn")
        with padded_bridge.stock_attention(self.pipe.model):
            for start in range(0, len(corpus), SYNTHESIS_BATCH):
                inputs = tokenizer(corpus.english[start : start + SYNTHESIS_BATCH], padding=True, return_tensors="pt")
                settings = {"max_length": 3 * inputs["input_ids"].shape[1] + 16, "num_beams": 1}
                ids = translator.generate(**inputs.to(DEVICE), forced_bos_token_id=code, **settings)
                tokenizer.batch_decode(ids)
                made.append((inputs["attention_mask"].sum(1, keepdim=True), ids[:, 2:] != tokenizer.pad_token_id))

        def needed(lengths: torch.Tensor, written: torch.Tensor) -> list[Work]:
            read = Work(2 * int(lengths.sum()) * weights_in(translator.get_encoder()), translator.dtype)
            return [read, *writing(translator, written & (written.cumsum(1) <= 3 * lengths + 14))]

        return lambda: [work for each in made for work in needed(*each)]

    def synthesis(self, corpus: Any) -> None:
        constants.HF_ASSETS_CACHE = str(self.folder)  # nothing is cached there yet
        hf_lmtools.complete_corpus(corpus.only([]), ["de"], self.pipe.model, self.pipe.processor)

    def score(self, corpus: Any) -> Any:
        model, tokenizer = self.scorer
        tokens = hf_lmtools.log_likelihood(model, corpus.english, tokenizer).num_tokens
        return lambda: [Work(2 * tokens * (weights_in(model) + head_of(model)), model.dtype)]

    def score_by_evaluate(self, corpus: Any) -> None:
        import evaluate

        metric = evaluate.load(hf_lmtools.metric_path("tube"))
        metric.compute(predictions=corpus.english, model=self.scorer[0], tokenizer=self.scorer[1])

    def score_by_command(self, corpus: Any) -> None:
        run_command("eval", "likelihood", model=self.backbones["llm"], data=self.file_of(corpus.english))

    def training_rows(self) -> Any:
        return hf_lmtools.TranslationRows(self.corpus(TRAINING_BATCH * TRAINING_STEPS // 2))

    def train_by_loop(self) -> Measurement:
        """Trains on batches that are made beforehand. Like the other two, it is timed in its second epoch."""
        model, rows = self.pipe.model.set_stage(1).train(), self.training_rows()
        collator = hf_lmtools.XBridgeCollator(self.pipe.processor)
        loader = torch.utils.data.DataLoader(rows, TRAINING_BATCH, shuffle=True, collate_fn=collator)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-5, fused=True)

        def epoch(batches: list[Any]) -> None:
            for batch in batches:
                model(**{name: tensor.to(DEVICE) for name, tensor in batch.items()}).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        watch = timed(partial(epoch, list(loader)), partial(epoch, batches := list(loader)))
        return watch.measurement(len(rows), "examples", training_work(model.eval(), batches))

    def train_by_trainer(self) -> Measurement:
        rows, model, processor = self.training_rows(), self.pipe.model, self.pipe.processor

        def run(shared: dict[str, Any]) -> None:
            args = hf_lmtools.XBridgeTrainingArguments(**shared, stage=1, per_device_train_batch_size=TRAINING_BATCH)
            hf_lmtools.XBridgeTrainer(model, args, train_dataset=rows, processing_class=processor).train()
            model.eval()

        return timed_training(run, TRAINING_STEPS, TRAINING_STEPS).measurement(len(rows), "examples")

    def train_by_command(self) -> Measurement:
        rows = self.training_rows()
        self.unload()

        def run(shared: dict[str, Any]) -> None:
            self.folder, steps = Path(shared.pop("output_dir")), shared.pop("max_steps")
            for language, texts in {"en": rows.corpus.english, **rows.corpus.sources}.items():
                self.file_of(texts, f"text.{language}")
            flags = {"data": self.folder / "text", "output_dir": self.folder / "out", "training": shared}
            flags |= {"stage1.max_steps": steps, "stage1.batch_size": TRAINING_BATCH, "joint": True}
            unused = ("warm_start.encoder_steps", "route_rows", "articleless_share", "validation_sentences")
            run_command(
                "train", "xbridge", "--languages", "de", "fr", **self.backbones, **flags, **dict.fromkeys(unused, 0)
            )

        return timed_training(run, TRAINING_STEPS, TRAINING_STEPS).measurement(len(rows), "examples")

    def load_backbones(self, corpus: Any) -> None:
        for role, auto in {"llm": AutoModelForCausalLM, "translator": AutoModelForSeq2SeqLM}.items():
            auto.from_pretrained(self.backbones[role], dtype=fast_dtype()).to(DEVICE)
            AutoProcessor.from_pretrained(self.backbones[role])

    def load(self, corpus: Any) -> None:
        AutoModel.from_pretrained(self.bridge).to(DEVICE)
        AutoProcessor.from_pretrained(self.bridge)

    def save(self, corpus: Any) -> None:
        self.pipe.save_pretrained(self.folder)
