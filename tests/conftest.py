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
