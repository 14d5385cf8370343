import functools

import pytest
import tiny
import torch
from harness import Client

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Returns the folder of a tiny model of the given architecture."""
    # The models are too small to gain from threads, which only wait for one another on a busy machine.
    torch.set_num_threads(1)
    return functools.cache(lambda kind="llama": tiny.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture
def serve(model, tmp_path_factory):
    """Starts a server on a tiny model, or on `base_model`, and returns its client. It uses CUDA if present."""
    clients = []

    def start(kind="llama", **settings):
        settings = {"devices": [DEVICE], "dtype": "float32"} | settings
        clients.append(
            Client(
                tmp_path_factory.mktemp("run"), base_model=settings.pop("base_model", None) or model(kind), **settings
            )
        )
        return clients[-1]

    yield start
    for client in clients:
        client.close()
