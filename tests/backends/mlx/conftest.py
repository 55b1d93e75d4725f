import pytest


@pytest.fixture(params=[False, True], ids=["cpu", "like_metal"])
def like_metal(request, monkeypatch):
    """Runs a test on our CPU kernels, and on the calls to MLX that a Mac makes."""
    if request.param:
        monkeypatch.setenv("POMONA_MLX_LIKE_METAL", "1")
    return request.param
