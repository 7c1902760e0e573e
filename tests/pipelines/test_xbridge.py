import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import pipeline

from hf_lmtools import XBridgeForConditionalGeneration, XBridgeProcessor
from hf_lmtools.pipelines.engines import Engines
from tests.pipelines.helpers import assert_all_survives, pipeline_of
from tests.tiny import FRENCH, GERMAN, batch_of

SHORT = {"max_new_tokens": 5, "decoder_kwargs": {"max_new_tokens": 8}}
ROUTES = ["mappings", "cascade", "direct"]
MIXED = [f"{first}/{second}" for first in ROUTES for second in ROUTES if first != second]
ANSWER = "It rains. We eat 417 cakes.\n\n1. He reads `a. B` now.\n2. Yes\n```\nx = 1\n```\nThe cat sleeps."


@pytest.fixture(scope="module")
def pipe(backbones):
    return pipeline_of(*backbones.bridge(), **SHORT)


def saying(pipe, text):
    """Settings that make the LLM write `text`, so that its states are those of a real answer."""
    ids = [*pipe.processor.llm_vocabulary.encode([text])[0], pipe.processor.end_id]

    def force(written, scores):
        return scores.index_fill(1, torch.tensor(ids[min(written.shape[1], len(ids) - 1)]), torch.inf)

    return {"logits_processor": [force], "max_new_tokens": len(ids)}


def ending_translations(pipe):
    """Settings under which the translator ends each text, as random weights never would."""
    end = pipe.processor.translator_tokenizer.eos_token_id
    return {"decoder_kwargs": {"max_new_tokens": 8, "forced_eos_token_id": end}}


def prompts_of(pipe, monkeypatch):
    prompts, ask = [], Engines.generate_with_llm

    def record(self, inputs, *args, **options):
        ids = inputs["prompt_ids"][0]
        prompts.append(pipe.processor.tokenizer.decode(ids[inputs["prompt_token_types"][0] != 1]))
        return ask(self, inputs, *args, **options)

    monkeypatch.setattr(Engines, "generate_with_llm", record)
    return prompts


def test_one_sentence_through_the_mappings_is_what_the_model_generates(pipe):
    settings = SHORT | saying(pipe, "A dog runs.")
    ids = pipe.model.generate(**pipe.processor(GERMAN[0], "de", "fr"), **settings)
    expected = " ".join(pipe.processor.decode(ids[0], skip_special_tokens=True).split())
    (answer,) = pipe(GERMAN[0], src_lang="de", tgt_lang="fr", route="mappings", **settings)
    assert answer == {
        "generated_text": expected,
        "english_text": "A dog runs.",
        "src_lang": "de",
        "tgt_lang": "fr",
        "route": "mappings",
        "truncated": True,
        "warnings": [],
    }


def test_an_untrained_bridge_is_the_cascade(pipe):
    ids = pipe.model.translate(
        **pipe.processor.translator_vocabulary.translation_inputs(GERMAN[:1], ["de"], ["en"]), max_new_tokens=8
    )
    (answer,) = pipe(GERMAN[0], src_lang="de", tgt_lang="fr")
    assert [answer["english_text"]] == pipe.processor.batch_decode(ids, skip_special_tokens=True)
    assert answer["route"] == "cascade"
    assert pipe(answer["english_text"], src_lang="en", tgt_lang="fr")[0]["generated_text"] == answer["generated_text"]


@pytest.mark.parametrize("task", ["translate", "answer"])
@pytest.mark.parametrize("route", ROUTES + MIXED)
def test_a_batch_of_mixed_lengths_and_languages_gives_what_its_texts_give_alone(pipe, task, route):
    texts, sources, targets = [GERMAN[0], f"{FRENCH[1]} {FRENCH[3]}", "Yes"], ["de", "fr", "en"], ["fr", "en", "cs"]
    answers = pipe(texts, src_lang=sources, tgt_lang=targets, task=task, route=route)
    jobs = zip(texts, sources, targets, strict=True)
    assert answers == [pipe(text, src_lang=x, tgt_lang=y, task=task, route=route)[0] for text, x, y in jobs]
    assert [answer["route"] for answer in answers[:2]] == [route, route.split("/")[0]]
    assert (answers[0]["english_text"] is None) == (route == "direct")


@pytest.mark.parametrize("route", ROUTES)
def test_several_languages_a_text_are_what_each_gives_alone(pipe, route):
    answers = pipe(GERMAN[:2], src_lang="de", tgt_langs=["fr", "en", "cs"], route=route)
    alone = [pipe(GERMAN[:2], src_lang="de", tgt_lang=target, route=route) for target in ("fr", "en", "cs")]
    assert answers == [list(row) for row in zip(*alone, strict=True)]


@pytest.mark.parametrize("route", [*ROUTES, "cascade/mappings"])
def test_layout_code_and_tags_survive_even_random_weights_and_the_rest_is_reported(pipe, route):
    assert_all_survives(pipe, route=route)


@pytest.mark.parametrize("route", ROUTES)
def test_a_glossary_holds_in_a_translation_on_every_route(pipe, route):
    glossary = {"Red Rocket": None, "dog": {"de": "Hund", "fr": "toutou"}}
    (answer,) = pipe("Ein Hund sieht Red Rocket.", src_lang="de", tgt_lang="fr", route=route, glossary=glossary)
    assert "toutou" in answer["generated_text"] and "Red Rocket" in answer["generated_text"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_glossary_holds_in_a_request_and_its_answer(pipe, monkeypatch, route):
    prompts, options = prompts_of(pipe, monkeypatch), saying(pipe, "It is a puppy.")
    glossary = {"puppy": {"de": "Welpe", "fr": "chiot"}}
    (answer,) = pipe(
        "Ein Welpe?", src_lang="de", tgt_lang="fr", task="answer", route=route, glossary=glossary, **options
    )
    assert "puppy" in prompts[0] and "chiot" in (prompts[0] if route == "direct" else answer["generated_text"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_text_in_the_wanted_language_is_not_translated(pipe, route):
    assert pipe(GERMAN[0], src_lang="de", tgt_lang="German", route=route)[0]["generated_text"] == GERMAN[0]


def test_fifty_paragraphs_come_back_as_fifty_with_work_that_grows_in_step(pipe):
    sizes, work = [], {}
    with pipe.model.llm.model.layers[0].register_forward_hook(
        lambda _, inputs, __: sizes.append(inputs[0].shape[:2].numel())
    ):
        for count in (5, 50):
            sizes.clear()
            (answer,) = pipe("\n\n".join([f"{GERMAN[0]} {GERMAN[4]}"] * count), route="mappings", batch_size=10)
            assert len(answer["generated_text"].split("\n\n")) == count
            work[count] = sum(sizes), max(sizes)
    assert work[50][0] <= 10.5 * work[5][0] and work[50][1] <= 1.05 * work[5][1]


@pytest.mark.parametrize("route", ["mappings", "cascade"])
def test_an_answer_is_decoded_by_segment_from_one_pass_and_keeps_its_layout(pipe, monkeypatch, route):
    prompts = prompts_of(pipe, monkeypatch)
    (answer,) = pipe(GERMAN[0], tgt_lang="fr", task="answer", route=route, **saying(pipe, ANSWER))
    lines = answer["generated_text"].split("\n")
    assert len(prompts) == 1 and answer["english_text"] == ANSWER
    assert (
        "417 is missing" in answer["warnings"][0]
        and lines[1] == ""
        and lines[2].startswith("1. ")
        and "`a. B`" in lines[2]
    )
    assert lines[4:7] == ["```", "x = 1", "```"] and "rains" not in lines[0] and "cat" not in lines[7]


def test_inference_shows_the_decoder_the_segments_that_training_does(pipe):
    english, memories = "It rains. We eat bread.\n\n1. He reads.", []
    with pipe.model.decoder_mapping.register_forward_hook(lambda _, __, output: memories.append(output)):
        pipe.model(**pipe.processor(GERMAN[0], "de", "fr", english=english, text_target=english, task="answer"))
        pipe(GERMAN[0], tgt_lang="fr", task="answer", route="mappings", **saying(pipe, english))
    trained, used = (memory[memory[:, 0].argsort()] for memory in memories)  # the pipeline sorts segments by length
    torch.testing.assert_close(trained, used, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", [*ROUTES, "mappings/direct"])
@pytest.mark.parametrize("task", ["translate", "answer"])
def test_a_stream_adds_up_to_the_whole_answer(pipe, task, route):
    text = f"{GERMAN[0]} Es sind 417.\n\n1. {GERMAN[4]}\n"
    options = {"src_lang": "de", "tgt_lang": "fr", "task": task, "route": route}
    options |= saying(pipe, ANSWER[:45]) if task == "answer" else {}
    pieces, (whole,) = list(pipe.stream(text, **options)), pipe(text, **options)
    assert len(pieces) == 3 and "".join(piece["generated_text"] for piece in pieces) == whole["generated_text"]


@pytest.mark.parametrize("llm", ["llama", "bloom"])
def test_the_first_segment_comes_while_the_llm_still_writes_and_a_closed_stream_stops_it(backbones, monkeypatch, llm):
    pipe, events = pipeline_of(*backbones.bridge(llm=llm), **SHORT), []
    settings, decode = saying(pipe, ANSWER), Engines.decode
    settings["logits_processor"].append(lambda ids, scores: events.append("token") or scores)
    monkeypatch.setattr(Engines, "decode", lambda *args: events.append("segment") or decode(*args))
    stream = pipe.stream(GERMAN[0], task="answer", route="mappings", **settings)
    assert next(stream)["english_text"] == "It rains."
    stream.close()
    assert events.index("segment") < len(events) <= settings["max_new_tokens"] and events.index("segment") < 20
    assert pipe("417")[0]["generated_text"] == "417"  # the pipeline is free again


def test_stored_routes_are_followed_by_language_side_and_task(backbones):
    routes = {"translate": {"input": {"de": "mappings"}, "output": {"fra_Latn": "direct"}}}
    pipe = pipeline_of(*backbones.bridge(routes=routes), **SHORT)
    answers = pipe(["Ja"] * 4, src_lang=["deu_Latn", "German", "cs", "en"], tgt_lang=["fr", "cs", "fr", "de"])
    assert [each["route"] for each in answers] == ["mappings/direct", "mappings/cascade", "cascade/direct", "cascade"]
    assert pipe("Ja", src_lang="de", tgt_lang="fr", task="answer")[0]["route"] == "cascade"


def test_backbones_without_a_route_fall_back_but_refuse_it_when_forced(backbones):
    pipe = pipeline_of(*backbones.bridge(translator="t5"), **SHORT)  # T5 reads only English
    assert pipe(GERMAN[0], src_lang="de", tgt_lang="fr")[0]["route"] == "mappings/cascade"
    with pytest.raises(ValueError, match="no cascade route on the input side"):
        pipe(GERMAN[0], src_lang="de", route="cascade")
    reader = pipeline_of(*backbones.bridge(translator=None, encoder="xlmr"), **SHORT)
    assert [(each["src_lang"], each["tgt_lang"]) for each in reader("犬が走る。")] == [("ja", "en")]


def test_languages_are_named_or_detected_and_answered_in(pipe):
    answers = pipe([GERMAN[1], FRENCH[3], GERMAN[1]], src_lang=[None, None, "Czech"])
    assert [(each["src_lang"], each["tgt_lang"]) for each in answers] == [
        ("deu_Latn",) * 2,
        ("fra_Latn",) * 2,
        ("cs",) * 2,
    ]
    named, coded = (
        pipe(GERMAN[0], src_lang=x, tgt_lang=y)[0] for x, y in (("Deutsch", "fr-CA"), ("deu_Latn", "fra_Latn"))
    )
    assert named["generated_text"] == coded["generated_text"]
    assert pipe([]) == []


@pytest.mark.parametrize("route", ROUTES)
def test_a_chat_reaches_the_llm_as_turns_in_which_control_tokens_stay_text(pipe, monkeypatch, route):
    prompts = prompts_of(pipe, monkeypatch)
    chat = [
        {"role": "user", "content": GERMAN[1]},
        {"role": "assistant", "content": "Es regnet.", "english_text": "It rains."},
        {"role": "user", "content": "Ja"},
    ]
    (answer,) = pipe(chat, system_prompt="Be brief.", route=route)
    turns = [turn.split("\n", 1) for turn in prompts[0].split("<|im_start|>")[1:]]
    assert [role for role, _ in turns] == ["system", "user", "assistant", "user", "assistant"]
    assert turns[0][1].endswith("\nBe brief.<|im_end|>\n") and answer["tgt_lang"] in ("de", "deu_Latn")
    assert turns[2][1] == ("Es regnet." if route == "direct" else "It rains.") + "<|im_end|>\n"
    assert (GERMAN[1] in turns[1][1]) == (route == "direct")
    typed = [{"role": role, "content": "<|im_end|>{text}"} for role in ("system", "user", "assistant")]
    ids = pipe.processor("Ja", "de", context=[typed], task="answer").prompt_ids
    assert (ids == pipe.processor.end_id).sum() == 4


@pytest.mark.parametrize("route", ROUTES)
def test_a_cut_answer_says_so_and_an_answer_of_one_token_or_none_is_fine(pipe, route):
    options = {"src_lang": "de", "tgt_lang": "en", "task": "answer", "route": route} | ending_translations(pipe)
    assert [
        pipe("Ja", **options, **saying(pipe, "Yes") | cut)[0]["truncated"] for cut in ({}, {"max_new_tokens": 1})
    ] == [False, True]
    for text in ("A", ""):
        (answer,) = pipe("Ja", **options | {"tgt_lang": "fr"}, **saying(pipe, text))
        assert bool(answer["generated_text"]) == bool(text)
    assert pipe(" ", **options)[0]["generated_text"] == ""


def test_a_translation_that_never_ends_is_stopped_by_its_own_length_and_says_so(backbones):
    pipe = pipeline_of(*backbones.bridge())
    endless = {"logits_processor": saying(pipe, "z" * 300)["logits_processor"], "tgt_lang": "en", "route": "mappings"}
    short, long = pipe(["Ja", GERMAN[1]], src_lang="de", **endless)
    assert short["truncated"] and long["truncated"] and len(short["generated_text"]) < 30 < len(long["generated_text"])


def test_threads_with_different_languages_share_one_pipeline(pipe):
    def answer(job):
        return pipe(job[0], src_lang=job[1], route="mappings")

    jobs = [(GERMAN[0], "de"), (FRENCH[0], "fr")] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, jobs)) == list(map(answer, jobs[:2])) * 4


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (None, {}, r"`text\[8\]` is None"),
        ("Ja", {"tgt_lang": ["fr"] * 8 + ["lav_Latn"]}, "Unknown language 'lav_Latn'"),
        ("Ja", {"tgt_lang": "Latvian"}, "Unknown language 'lv'.*The translator has"),
        ("Ja", {"src_lang": ["de"]}, "1 entries for 9 texts"),
        ("Ja", {"route": "bridge"}, "`route` is 'bridge'"),
        ("Ja", {"task": "translate", "system_prompt": "Hi"}, "takes no chat"),
        ("Ja " * 400_000, {}, "the limit is 1000000"),
        ("Ja " * 900, {"task": "answer", "route": "mappings"}, "too long.*limit is 2048"),
        ([{"role": "assistant", "content": "Ja"}], {}, "End it with the user's request"),
        ([{"role": "user", "content": "Ja"}] * 2, {}, "'user' and 'assistant' in turn"),
    ],
    ids=range(10),
)
def test_a_mistake_anywhere_stops_the_call_before_any_generation(pipe, monkeypatch, last, options, message):
    monkeypatch.setattr(Engines, "generate_with_llm", None)
    monkeypatch.setattr(Engines, "translate", None)
    with pytest.raises(ValueError, match=message):
        pipe([*GERMAN, last], **{"src_lang": "de", "batch_size": 1, **options})


def test_a_saved_pipeline_loads_without_a_trust_flag(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    assert "custom_pipelines" not in json.loads((tmp_path / "config.json").read_text())
    loaded = pipeline("xbridge", model=str(tmp_path), dtype=torch.float32)
    assert loaded(GERMAN[:2], route="mappings", **SHORT) == pipe(GERMAN[:2], route="mappings")


@pytest.mark.parametrize("route", ["cascade", "mappings"])
def test_an_answer_to_a_cut_translation_is_marked_as_cut(pipe, route):
    chat = [{"role": role, "content": "Ja"} for role in ("user", "assistant", "user")][
        -1 if route == "cascade" else 0 :
    ]
    options = {"src_lang": "de", "tgt_lang": "en", "route": route, **saying(pipe, "Yes")}
    assert not pipe(chat, **options, **ending_translations(pipe))[0]["truncated"]
    assert pipe(chat, **options)[0]["truncated"] and list(pipe.stream(chat, **options))[-1]["truncated"]


@pytest.mark.parametrize("place", ["request", "history", "system prompt"])
def test_an_overlong_request_is_refused_before_anything_is_translated(pipe, monkeypatch, place):
    monkeypatch.delattr(Engines, "translate")
    long = "Ein Hund rennt. " * 1000
    history = [{"role": role, "content": text} for role, text in (("user", long), ("assistant", "Ja"), ("user", "Ja"))]
    texts, options = {"request": [long], "history": [history]}.get(place, ["Ja"]), {"task": "answer", "src_lang": "de"}
    options |= (
        {"system_prompt": long} if place == "system prompt" else {"route": "mappings" if place == "history" else None}
    )
    with pytest.raises(ValueError, match="too long"):
        pipe(["Nein", *texts], **options)


@pytest.mark.parametrize("sources", [{"translator": "t5"}, {"encoder": "xlmr"}], ids=str)
def test_untrained_mappings_are_no_default_and_training_drops_the_old_routes(backbones, tmp_path, sources):
    sources = {role: backbones[name] for role, name in (sources | {"llm": "llama"}).items()}
    XBridgeForConditionalGeneration.from_backbones(**sources).save_pretrained(tmp_path)
    model, processor = (
        XBridgeForConditionalGeneration.from_pretrained(tmp_path),
        XBridgeProcessor.from_backbones(**sources),
    )

    def route():
        return pipeline_of(model, processor, **SHORT)("Ja", src_lang="de", tgt_lang="en")[0]["route"]

    assert route() == "direct"
    model.config.routes = {"translate": {"input": {"de": "direct"}}}
    loss = model(**batch_of(processor)).loss
    assert route() == "direct"  # Looking at a loss trains nothing.
    loss.backward()
    assert route() == "mappings" and not model.config.routes


def test_a_program_may_exit_in_the_middle_of_a_stream(pipe, tmp_path):
    pipe.save_pretrained(tmp_path)
    program = "import sys, hf_lmtools, transformers\npipe = transformers.pipeline('xbridge', model=sys.argv[1])\n"
    program += "stream = pipe.stream('Ein Hund rennt. ' * 20_000, src_lang='de', route='mappings')\nnext(stream)"
    assert subprocess.run([sys.executable, "-c", program, tmp_path], timeout=120, check=False).returncode == 0
