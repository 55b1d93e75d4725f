"""On the Metal code path, the device samples each token and has the next pass before the host reads it."""

import metal
import pytest

import pomona

PROMPT = [5, 6, 7, 8, 9, 10, 11]
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5},
    {"temperature": 1.3, "seed": 1},
    {"temperature": 0.8, "top_k": 5, "seed": 2},
    {"top_p": 0.7, "repetition_penalty": 1.2, "seed": 3},
    {"min_p": 0.2, "temperature": 1.5, "seed": 2**70},
    {"top_k": 10**12, "top_p": 1e-9, "seed": 4},
]


def loaded(path, on_metal_path):
    with metal.code_path(on_metal_path):
        model = pomona.load(path)
        pomona.generate(model, [1], max_tokens=1)
    return model


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_the_queue_runs_empty_only_at_an_answers_ends(exported, kind, on_metal_path):
    file = exported(kind)
    expected, drains = file.greedy(PROMPT, 40), []
    for count in (8, 40):
        model = pomona.load(file.path)
        metal.Calls()
        assert pomona.generate(model, PROMPT, max_tokens=count, speculate=False).tokens == expected[:count]
        drains.append(metal.Calls().drains)
    assert len(expected) == 40 and drains[0] == drains[1] > 0


@pytest.mark.parametrize("options", SAMPLINGS)
def test_the_device_chooses_the_tokens_that_the_host_does(exported, options):
    device, host = (loaded(exported().path, way) for way in (True, False))
    answers = [
        pomona.generate(model, PROMPT, max_tokens=60, speculate=False, **options).tokens for model in (device, host)
    ]
    assert answers[0] == answers[1]


@pytest.mark.parametrize("kind", ["full", "sliding", "recurrent"])
def test_an_answer_that_is_left_with_a_pass_queued_can_be_carried_on(exported, kind, on_metal_path):
    file = exported(kind)
    model, whole = pomona.load(file.path), file.greedy(PROMPT, 40)
    for count in (3, 30):
        stream = pomona.stream(model, PROMPT, max_tokens=40, speculate=False)
        first = [next(stream.steps).token for _ in range(count)]
        stream.close()
        done = pomona.generate(model, PROMPT + first, max_tokens=40 - count, temperature=0)
        assert (first + done.tokens, done.reused_tokens) == (whole, len(PROMPT) + count - 1)
