import pytest


@pytest.fixture(scope="session")
def bridge_folder(backbones, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bridge")
    for part in backbones.bridge():
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def generate(bridge_folder):
    brief = ["--max_new_tokens=4", "--decoder.max_new_tokens=6"]
    return ["generate", f"--model={bridge_folder}", "--src_lang=de", "--route=mappings", *brief]
