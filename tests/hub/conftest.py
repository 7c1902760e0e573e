import os

import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory

from tests.hub.loopback import TOKEN, Hub


@pytest.fixture(scope="module")
def hub(backbones, tmp_path_factory):
    """Takes every request of this process, and of one started with `hub.environment`. Hosts two backbones."""
    server, home = Hub(), tmp_path_factory.mktemp("home")
    server.host("makers/llm", backbones["llama"], "apache-2.0")
    server.host("makers/translator", backbones["nllb"], "cc-by-nc-4.0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        for name, value in {"HF_HUB_CACHE": str(home), "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
            patch.setattr(constants, name, value)
        server.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        server.environment |= {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        server.environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        set_client_factory(server.client)
        yield server
        set_client_factory(default_client_factory)
    server.shutdown()
    server.server_close()
