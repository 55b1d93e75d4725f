"""Keeps the many small exports in these tests cheap."""

import gc
import logging

import pytest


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
