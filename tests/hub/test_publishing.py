import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, RepoCard
from markdown_it import MarkdownIt
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor

from hf_lmtools import LMTrainer, LMTrainingArguments, log_likelihood, publish, train_lm
from hf_lmtools.hub import saved_models
from hf_lmtools.hub.licences import Credit, choose_licence
from hf_lmtools.models.xbridge import backbones as backbones_module
from hf_lmtools_command import main
from tests.hub.helpers import hosted_bridge
from tests.hub.loopback import TOKEN
from tests.hub.outputs import BRIDGE, IDS, load, outputs, snippets
from tests.models.lmtools.helpers import make_model
from tests.pipelines.helpers import pipeline_of
from tests.tiny import ENGLISH, llm_tokenizer, write_corpus
from tests.training.interrupted import QUIET, lm_recipe
from tests.training.lm.helpers import ROWS
from tests.training.xbridge.helpers import make_trainer

VALIDATION = {"stage1": {"loss": 1.23456, "english_chrf": 50.0}, "input de": {"cascade": 61.04, "mappings": 58.26}}


def files_of(hub, name):
    return hub.repos["model", f"owner/{name}"].files


def card_of(hub, name):
    return ModelCard(files_of(hub, name)["README.md"].decode())


def assert_clean(hub, name, tmp_path):
    """Every folder of the tests lies under one base."""
    for file, content in files_of(hub, name).items():
        assert Path(file).suffix in (".json", ".py", ".md", ".safetensors", ".jinja")
        assert str(tmp_path.parent).encode() not in content and TOKEN.encode() not in content, file


@pytest.fixture(scope="module")
def run(backbones, tmp_path_factory):
    """A finished run on local backbones, with things in its folder that are not to be published."""
    folder, (model, processor) = tmp_path_factory.mktemp("run"), backbones.bridge(languages=["de", "fra_Latn"])
    for part in (model, processor):
        part.save_pretrained(folder)
    (folder / "validation.json").write_text(json.dumps(VALIDATION))
    (folder / "notes.txt").write_text("private")
    return folder


def test_the_command_publishes_a_run_with_its_results_and_licence(hub, backbones, run, tmp_path, capsys):
    flags = [f"--data={write_corpus(tmp_path)}", "--max_rows=2", "--max_new_tokens=2", "--decoder.max_new_tokens=3"]
    assert main(["eval", "xbridge", f"--model={run}", *flags, "--languages=de:fr", "--systems=bridge", "--json"]) == 0
    (tmp_path / "captions.json").write_text(printed := capsys.readouterr().out)
    command = ["publish", f"--model={run}", "--repo_id=owner/run", "--llm=makers/llm", "--translator=makers/translator"]
    command += [f"--results={tmp_path}/captions.json", "--private"]

    assert main([*command, "--dry-run", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert ("model", "owner/run") not in hub.repos
    assert main(command) == 0
    assert files_of(hub, "run").keys() == {*shown["files"], "README.md"}
    assert files_of(hub, "run")["README.md"].decode() == shown["card"]
    assert hub.repos["model", "owner/run"].settings["visibility"] == "private"
    assert_clean(hub, "run", tmp_path)
    assert_close(outputs(*load(BRIDGE, "owner/run")), outputs(*backbones.bridge()), atol=0, rtol=0)

    card, scores = card_of(hub, "run"), json.loads(printed)["results"][0]["scores"]
    assert (card.data.license, card.data.language) == ("cc-by-nc-4.0", ["en", "de", "fr"])
    assert (card.data.base_model, card.data.pipeline_tag) == (["makers/llm", "makers/translator"], "translation")
    listed = {each.metric_type: each.metric_value for each in card.data.eval_results if each.dataset_name == "captions"}
    assert listed == {name: round(figure["value"], 2) for name, figure in scores.items()}
    assert all(text in card.text for text in ("| stage1 | 1.235 |", "| input de | 61.0 | 58.3 |", "non-commercial"))


def test_a_local_backbone_is_refused_or_bundled(hub, backbones, tmp_path):
    translator = shutil.copytree(backbones["nllb"], tmp_path / "nllb-copy")
    model, processor = hosted_bridge(backbones)
    model.save_pretrained(tmp_path / "bridge")
    model = AutoModel.from_pretrained(tmp_path / "bridge", translator=translator)
    with pytest.raises(ValueError, match="nllb-copy, exists only here"):
        model.push_to_hub("bundle")
    with pytest.raises(ValueError, match="exists only here"):
        model.save_pretrained(tmp_path / "bundle", push_to_hub=True)
    with pytest.raises(ValueError, match="would publish the local path"):
        model.config.push_to_hub("bundle")
    assert ("model", "owner/bundle") not in hub.repos

    model.push_to_hub("bundle", processor=processor, bundle_local=True)
    shutil.rmtree(translator)
    loaded, loaded_processor = load(BRIDGE, "owner/bundle")
    assert [role for role, record in loaded.config.backbones.items() if record["bundled"]] == ["translator"]
    assert_close(outputs(loaded, loaded_processor), outputs(model, processor), atol=0, rtol=0)
    assert_clean(hub, "bundle", tmp_path)
    assert (card_of(hub, "bundle").data.base_model, card_of(hub, "bundle").data.license) == (
        ["makers/llm"],
        "cc-by-nc-4.0",
    )


@pytest.mark.parametrize(
    ("licences", "wanted", "earlier", "expected"),
    [
        ([], None, None, None),
        (["mit", "apache-2.0"], None, None, "apache-2.0"),
        (["mit", "apache-2.0"], "cc-by-4.0", "mit", "cc-by-4.0"),
        (["mit", "apache-2.0"], None, "cc-by-4.0", "cc-by-4.0"),
        (["apache-2.0", "unknown"], None, None, "unknown"),
        (["cc-by-nc-4.0", "unknown"], None, "mit", "cc-by-nc-4.0"),
        (["cc-by-nc-4.0", "llama3"], None, None, "other"),
    ],
)
def test_the_strictest_licence_holds(licences, wanted, earlier, expected):
    assert choose_licence([Credit("llm", "llama", None, each) for each in licences], wanted, earlier) == expected


def test_users_text_stays_text_in_a_card(hub, backbones):
    model, processor = hosted_bridge(backbones)
    processor.instruction = text = "<script>x</script> {{ 7 * 7 }} [a](b) | *c* &amp;\n\n```python\nexit()\n```\n# d"
    model.push_to_hub("text", processor=processor)
    paragraphs = [token for token in MarkdownIt().parse(card_of(hub, "text").text) if "script" in token.content]
    assert [(part.type, part.content) for part in paragraphs[0].children] == [
        ("text", f"It uses this instruction: {' '.join(text.split())}")
    ]
    assert len(snippets(card_of(hub, "text").text)) == 2


@pytest.mark.parametrize("secret", [TOKEN, "hf_" + "a1" * 17, str(Path(__file__))], ids=["own", "another", "path"])
def test_a_token_or_a_path_in_a_config_is_refused(hub, secret):
    with pytest.raises(ValueError, match=r"config\.json"):
        make_model(notes={"sources": [secret]}).push_to_hub("secret")
    assert ("model", "owner/secret") not in hub.repos


def test_pushing_again_keeps_the_owners_words_and_drops_old_weights_and_results(hub):
    make_model().push_to_hub("again", validation={"loss": 4.321}, tags=["first"], license="mit")
    files = files_of(hub, "again")
    files["README.md"] = files["README.md"].replace(b"---\n", b"---\ndatasets: [mine]\n", 1) + b"\nMy own notes.\n"
    model = make_model(positions="learned")
    model.push_to_hub("again", max_shard_size="20KB")
    card = card_of(hub, "again")
    assert card.text.count("My own notes.") == card.text.count("## Use") == 1 and "4.321" not in card.text
    assert (card.data.datasets, card.data.license, card.data.tags[-1]) == (["mine"], "mit", "first")
    assert torch.equal(AutoModelForCausalLM.from_pretrained("owner/again")(IDS).logits, model(IDS).logits)

    make_model().push_to_hub("again", revision="trial")
    assert AutoModel.from_pretrained("owner/again", revision="trial").config.position_embedding_type == "rotary"
    assert AutoModel.from_pretrained("owner/again").config.position_embedding_type == "learned"


def test_a_bridges_trainer_pushes_during_and_after_training(hub, backbones, tmp_path):
    options = {"push_to_hub": True, "hub_token": TOKEN, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    with pytest.raises(ValueError, match="exists only here"):  # and not only once it has trained
        make_trainer(*backbones.bridge(), tmp_path / "trained", **options)
    model, processor = hosted_bridge(backbones)
    with pytest.raises(ValueError, match="pickles"):
        make_trainer(model, processor, tmp_path / "trained", hub_strategy="checkpoint", **options)
    trainer = make_trainer(model, processor, tmp_path / "trained", scored_rows=0, **options)
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    trainer.push_to_hub()
    steps = ["Training in progress, step 1", "Training in progress, step 2"]
    assert hub.repos["model", "owner/trained"].messages[1:] == [*steps, "End of training"]
    assert f"{loss:.3f}" in card_of(hub, "trained").text
    assert_clean(hub, "trained", tmp_path)
    assert_close(outputs(*load(BRIDGE, "owner/trained")), outputs(model.eval(), processor), atol=0, rtol=0)


def test_an_adapter_is_pushed_once_its_base_is_on_the_hub(hub, tmp_path):
    make_model().save_pretrained(tmp_path / "base", push_to_hub=True)
    lora = {"target_modules": ["qkv_proj"], "task_type": "CAUSAL_LM"}
    with pytest.raises(ValueError, match="base, exists only here"):
        publish(get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), LoraConfig(**lora)), "adapter")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("owner/base"), LoraConfig(**lora))
    args = LMTrainingArguments(tmp_path / "adapter", max_steps=2, warmup_steps=0, bf16=False, use_cpu=True)
    trainer = LMTrainer(model, args, train_dataset=ROWS)
    trainer.train()
    trainer.push_to_hub(blocking=False).result()
    assert_clean(hub, "adapter", tmp_path)
    exec(snippets(card_of(hub, "adapter").text)[0], names := {})
    assert_close(names["model"](IDS).logits, model.eval()(input_ids=IDS).logits)
    assert not torch.allclose(names["model"](IDS).logits, make_model()(IDS).logits)


def test_a_small_models_card_has_its_likelihood_and_a_snippet_for_its_tokenizer(hub, tmp_path, capsys):
    for part in (make_model(vocab_size=320, bos_token_id=0), llm_tokenizer(chat=False)):
        part.save_pretrained(tmp_path / "lm")
    (tmp_path / "test.txt").write_text("\n".join(ENGLISH))
    assert main(["eval", "likelihood", f"--model={tmp_path}/lm", f"--data={tmp_path}/test.txt", "--json"]) == 0
    (tmp_path / "test.json").write_text(printed := capsys.readouterr().out)
    assert main(["publish", f"--model={tmp_path}/lm", "--repo_id=lm", f"--results={tmp_path}/test.json"]) == 0
    card = card_of(hub, "lm")
    assert card.data.eval_results[0].metric_value == round(json.loads(printed)["perplexity_upper"], 3)
    assert card.data.license is None
    assert_clean(hub, "lm", tmp_path)
    capsys.readouterr()
    exec(snippets(card.text)[0], {})
    assert capsys.readouterr().out.startswith("The")


def test_the_metrics_space_has_a_card_that_names_it(hub):
    assert main(["publish", "--metric=tube", "--repo_id=owner/tube"]) == 0
    space = hub.repos["space", "owner/tube"]
    card = RepoCard(space.files["README.md"].decode())
    assert space.files.keys() == {"README.md", "index.html", "tube.py"}
    assert card.data.sdk == space.settings["sdk"] and "evaluate.load('owner/tube')" in card.text


def test_publishing_keeps_a_dtype_that_this_machine_is_slow_at(hub, backbones, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones_module, "fast_dtype", lambda: torch.float32)
    for part in backbones.bridge(dtype=torch.bfloat16):
        part.save_pretrained(tmp_path)
    assert main(["publish", f"--model={tmp_path}", "--repo_id=owner/bf16", "--bundle_local"]) == 0
    records = json.loads(files_of(hub, "bf16")["config.json"])["backbones"]
    assert {record["dtype"] for record in records.values()} == {"bfloat16"}


def test_files_that_do_not_give_the_models_outputs_are_not_uploaded(hub, tmp_path, monkeypatch):
    def prepare_another(model, *args, prepare=saved_models.prepare, **options):
        return prepare(make_model(positions="learned"), *args, **options)

    make_model().save_pretrained(tmp_path)
    monkeypatch.setattr(saved_models, "prepare", prepare_another)
    assert main(["publish", f"--model={tmp_path}", "--repo_id=owner/wrong"]) == 1
    assert ("model", "owner/wrong") not in hub.repos


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model={run}", "exists only here"),
        ("--model={run}/nowhere", "holds no model"),
        ("--model={llm}", "not one of ours"),
        ("--model={run} --bundle_local --license=mit", "cannot be under 'mit'"),
        ("--model={run} --bundle_local --results={run}/notes.txt", "holds no results"),
        ("--model={run} --repo_id=a/b/c", "a/b/c"),
        ("--metric=tube --bundle_local", "is for a model"),
        ("--metric=tube", "Invalid credentials"),
    ],
)
def test_a_mistake_is_one_line(hub, backbones, run, capsys, monkeypatch, flags, message):
    monkeypatch.setenv("HF_TOKEN", "expired-token")
    flags = [flag.format(run=run, llm=backbones["llama"]) for flag in flags.split()]
    assert main(["publish", *flags, *["--repo_id=owner/mistake"] * ("a/b/c" not in message)]) == 1
    printed = capsys.readouterr()
    assert not printed.out and message in printed.err.splitlines()[-1] and "Traceback" not in printed.err


def test_a_processor_of_a_later_format_is_refused(run, tmp_path):
    path = shutil.copytree(run, tmp_path / "later") / "processor_config.json"
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(ValueError, match="Upgrade hf-lmtools"):
        AutoProcessor.from_pretrained(path.parent)


def test_a_pipeline_uploads_its_processor_and_makes_every_check(hub, backbones, tmp_path):
    local = pipeline_of(*backbones.bridge())
    with pytest.raises(ValueError, match="exists only here"):
        local.push_to_hub("owner/local-pipeline")
    assert ("model", "owner/local-pipeline") not in hub.repos

    pipe = pipeline_of(*hosted_bridge(backbones))
    pipe.push_to_hub("owner/pipeline")
    pipe.save_pretrained(tmp_path, push_to_hub=True, repo_id="owner/saved-pipeline")
    for name in ("pipeline", "saved-pipeline"):
        assert {"README.md", "model.safetensors", "processor_config.json"} <= files_of(hub, name).keys()
        assert_clean(hub, name, tmp_path)
    pipe.processor.instruction = f"Use {TOKEN}"
    with pytest.raises(ValueError, match="access token"):
        pipe.push_to_hub("owner/pipeline")


def test_nothing_private_goes_to_a_public_repository(hub, tmp_path, capsys):
    make_model().save_pretrained(tmp_path)
    command = ["publish", f"--model={tmp_path}"]
    assert main([*command, "--repo_id=owner/open"]) == 0
    commits = len(hub.repos["model", "owner/open"].commits)
    assert main([*command, "--repo_id=owner/open", "--private"]) == 1 and "is public" in capsys.readouterr().err
    args = LMTrainingArguments(tmp_path, push_to_hub=True, hub_model_id="owner/open", hub_private_repo=True)
    with pytest.raises(ValueError, match="is public"):
        LMTrainer(make_model(), args)
    assert len(hub.repos["model", "owner/open"].commits) == commits
    assert [main([*command, "--repo_id=owner/closed", "--private"]) for _ in range(2)] == [0, 0]


def test_a_model_with_nan_is_not_published(tmp_path, capsys):
    (model := make_model()).model.norm.weight.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    assert main(["publish", f"--model={tmp_path}", "--repo_id=owner/nan", "--dry-run"]) == 1
    assert "NaN" in capsys.readouterr().err


def test_a_recipe_that_pushes_uploads_its_finished_model_and_stores_no_token(hub, tmp_path):
    recipe = lm_recipe(tmp_path)
    recipe.training = QUIET | {"push_to_hub": True, "hub_token": TOKEN, "hub_strategy": "end"}
    train_lm(recipe)
    assert files_of(hub, "out")["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert not any(TOKEN.encode() in path.read_bytes() for path in (tmp_path / "out").rglob("*.*") if path.is_file())


def test_commands_load_the_revision_that_is_asked_for(hub, backbones, capsys):
    model, processor = hosted_bridge(backbones)
    model.push_to_hub("owner/revised-bridge", processor=processor, revision="other")
    command = ["generate", "--model=owner/revised-bridge", "--src_lang=de", "--max_new_tokens=2", "Ja"]
    assert [main(command), main([*command, "--revision=other"])] == [1, 0]

    hub.repos["model", "makers/llm"].commit(
        "old", {path.name: path.read_bytes() for path in Path(backbones["qwen2"]).iterdir()}, ""
    )
    capsys.readouterr()
    assert main(["eval", "likelihood", "--model=makers/llm", "--revision=old", "--json", "A dog."]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record["log_likelihood_lower"] == pytest.approx(log_likelihood(backbones["qwen2"], "A dog.").lower)
    assert "model:makers/llm@old|" in record["signature"]
