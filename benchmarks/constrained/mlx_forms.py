"""Constrained decoding of SmolLM2-135M on MLX: the passes that forms take, and what a mask adds to a token.

A .pte of that model may be given, to save exporting it.
"""

import statistics
import sys
from typing import Any

import measuring
import torch
from measuring import LANGUAGE_MODEL, report

import pomona
from pomona.frontends.hub import import_pretrained

TOKENS, ROUNDS = 24, 7
TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
FORMS: dict[str, dict[str, Any]] = {
    "Maria Lopez, 34, is a nurse in Madrid, and is married.": {
        "name": TEXT,
        "age": WHOLE,
        "city": TEXT,
        "occupation": TEXT,
        "married": FLAG,
    },
    "Order 3 blue mugs for Tom, by express delivery.": {
        "customer_name": TEXT,
        "product": TEXT,
        "colour": {"enum": ["red", "green", "blue"]},
        "quantity": {**WHOLE, "minimum": 1, "maximum": 99},
        "is_express": FLAG,
    },
    "Dune is a science fiction novel by Frank Herbert, published in 1965 in English.": {
        "title": TEXT,
        "author": TEXT,
        "year": WHOLE,
        "genre": TEXT,
        "language": TEXT,
    },
}


def ask(model: pomona.Model, question: str, **options: Any) -> pomona.Generation:
    return pomona.generate(model, [{"role": "user", "content": question}], temperature=0, **options)


def token_cost(model: pomona.Model) -> float:
    """Within one long string, where no token is forced, against free text. Neither drafts."""
    ratios = []
    for number in range(ROUNDS):
        rates = {}
        for name, schema in [("free", None), ("held", {**TEXT, "minLength": 1})][:: -1 if number % 2 else 1]:
            answer = ask(model, "Tell a long story.", schema=schema, max_tokens=TOKENS, speculate=False)
            assert len(answer.tokens) == TOKENS and answer.decode_tokens_per_second
            rates[name] = answer.decode_tokens_per_second
        ratios.append(rates["free"] / rates["held"])
    return statistics.median(ratios)


def main() -> None:
    if not (path := sys.argv[1:] and sys.argv[1]):
        imported = import_pretrained(LANGUAGE_MODEL, dtype=torch.float32, max_context=1024)
        path = str(measuring.lowered(imported.methods(), imported.constant_methods))
    for way in measuring.each_way():
        model = pomona.load(path)
        report(f"a constrained token's time against a free one's, {way}", token_cost(model), "", at_most=1.1)
        for facts, fields in FORMS.items():
            schema = {"type": "object", "properties": fields, "required": [*fields]}
            answer = ask(model, f"{facts} Give {', '.join(fields)} as JSON.", schema=schema)
            assert answer.parsed.keys() == fields.keys()
            detail = f"{answer.passes} passes for {len(answer.tokens)} tokens: {answer.text}"
            report(
                f"passes a token in a form of five fields, {way}",
                answer.passes / len(answer.tokens),
                detail,
                at_most=0.5,
            )


if __name__ == "__main__":
    main()
