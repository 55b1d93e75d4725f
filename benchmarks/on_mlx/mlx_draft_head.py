"""SmolLM2-135M on free text with a distilled draft head, against the same file with no drafts.

Distilling takes a quarter of an hour. To skip it, give the path of such an export in float32.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import measuring
import numpy as np
from measuring import LANGUAGE_MODEL, report
from prompts import FREE_TEXT

import pomona
from pomona.frontends.hub.drafting.training import before_repeat

TOKENS = 96
GREEDY = {"temperature": 0, "repetition_penalty": 1}
# A pass over so many tokens, in single-token passes, as ml-explore/mlx's issues 3888 (an estimate) and 3852 give it.
ROWS, COSTS = (1, 2, 4, 8), {"half precision on an M3": (1, 1.03, 1.1, 1.25), "int4 on an M4": (1, 1.05, 1.43, 2.45)}
HEAD_COST = 0.17  # The weights that one draft reads, as a share of the model's.


def compared(model: pomona.Model, lengths: Sequence[int], *settings: dict[str, Any]) -> list[tuple[float, float]]:
    """For each of the settings, tokens a pass and tokens a second. Both leave out the prefill and its token."""
    totals = np.zeros((len(settings), 3))
    for number, (prompt, length) in enumerate(zip(FREE_TEXT, lengths, strict=False)):
        answers = []
        for index in range(len(settings))[:: -1 if number % 2 else 1]:
            answer = pomona.generate(model, [{"role": "user", "content": prompt}], max_tokens=length, **settings[index])
            count = len(answer.tokens) - 1
            totals[index] += count, answer.passes - 1, count / (answer.decode_tokens_per_second or 1)
            answers.append(answer.tokens)
        assert all(each == answers[0] for each in answers), "Drafts changed the tokens."
    return [(tokens / passes, tokens / seconds) for tokens, passes, seconds in totals]


def report_rate(
    work: str, model: pomona.Model, lengths: Sequence[int], sampling: dict[str, Any], target: float
) -> None:
    (per_pass, drafted), (_, plain) = compared(model, lengths, sampling, {**sampling, "speculate": False})
    detail = f"{drafted:.1f} against {plain:.1f} tokens/s, {per_pass:.2f} tokens a pass"
    report(work, drafted / plain, detail, at_least=target)


def main() -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] else measuring.new_path()
    if not sys.argv[1:]:
        pomona.export(LANGUAGE_MODEL, path, "mlx", dtype="float32", max_context=1024, draft_head="distill")
    model, chats = pomona.load(path), [[{"role": "user", "content": prompt}] for prompt in FREE_TEXT]
    lengths = [before_repeat(pomona.generate(model, chat, max_tokens=TOKENS, **GREEDY).tokens) for chat in chats]
    found = compared(model, lengths, *({**GREEDY, "num_draft_tokens": count} for count in (1, 4)))
    per_pass = {1: found[0][0], 4: found[1][0]}
    detail = f"{per_pass[1]:.2f} with 1 draft token, over {sum(lengths)} tokens"
    report("Draft head, tokens a pass with 4 draft tokens", per_pass[4], detail, at_least=1.6)
    for chip, costs in COSTS.items():
        rate, count = max((each / (np.interp(n + 1, ROWS, costs) + HEAD_COST), n) for n, each in per_pass.items())
        report(f"Draft head, modelled rate in {chip}", rate, f"not measured; {count} draft token(s)", at_least=1.0)
    for way in measuring.each_way():
        model = pomona.load(path)
        report_rate(f"Draft head, rate against no drafts, {way}", model, lengths, GREEDY, 1.2)
        report_rate(
            f"Drafts that do not pay, at temperature 4, {way}", model, [64] * 6, {"temperature": 4, "seed": 0}, 0.97
        )


if __name__ == "__main__":
    main()
