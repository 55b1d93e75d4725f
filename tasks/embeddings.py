"""Texts to embeddings with an exported sentence-transformers model."""

from collections.abc import Sequence

import numpy as np

from pomona.runtime_bridge import shutdown
from pomona.runtime_bridge.model import Model
from pomona.tasks.engine import engine_of, to_json


def embed(model: Model, texts: str | Sequence[str], **options: str | None) -> np.ndarray:
    """A float32 row for each text, or one vector for a single text. A long text is truncated, as by its own library.

    `prompt_name` picks one of the model's prompts to put before each text, such as "query", and `prompt` gives another.
    """
    engine, is_single = engine_of(model), isinstance(texts, str)
    with shutdown.exit_guard:
        rows = engine.embed(to_json([texts] if is_single else texts, "A text"), to_json(options, "An option"))
    return rows[0] if is_single else rows
