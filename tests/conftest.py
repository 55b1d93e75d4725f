import gc
import logging

import pytest
import torch

import pomona

pomona.register_backends()  # Before anything imports mlx, so that it gets the tuned BLAS.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POMONA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="module")
def cheap_exports():
    gc.freeze()  # Otherwise each full collection walks all that torch and transformers have imported.
    with pytest.MonkeyPatch.context() as patch:
        # pytest gives a logger that does not propagate a handler, and then torch prints every graph to this one.
        trace = logging.getLogger("torch.__trace")
        patch.setattr(trace, "propagate", True)
        patch.setattr(trace, "handlers", [])
        yield
    gc.unfreeze()
