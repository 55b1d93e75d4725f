"""Questions about images get transformers' answers, whatever form the images come in."""

import base64
import functools
import io
from dataclasses import dataclass

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from harness import on_both
from sklearn.datasets import load_sample_image
from small_vision import greedy, picture, question, saved

import pomona
from pomona import PomonaError
from pomona.compile_specs.tokenizer import Tokenizer
from pomona.frontends.hub import import_pretrained
from pomona.tasks.images import ImageCache, read_image
from pomona.tools.cli.app import main

WIDE, TALL, OTHER = picture(50, 90), picture(100, 44, seed=1), picture(50, 90, seed=2)
QUICK = [("idefics3", "mlx"), ("gemma3", "mlx"), ("qwen3_vl", "mlx")]
SLOW = [("llava", "mlx"), ("qwen2_5_vl", "mlx"), ("qwen3_5", "mlx")]
SLOW += [(family, "coreai") for family in ("idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl")]


@dataclass
class Exported:
    report: object
    loaded: pomona.Model
    model: transformers.PreTrainedModel
    processor: transformers.ProcessorMixin

    def assert_answers(self, messages, answer=None, **processor_kwargs):
        tokens, logprobs = greedy(self.model, self.processor, messages, **processor_kwargs)
        answer = answer or pomona.generate(self.loaded, messages, max_tokens=6, logprobs=True)
        assert answer.tokens == tokens and answer.logprobs == pytest.approx(logprobs, abs=1e-4)
        return answer


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(family, backend="mlx", **options):
        model, processor = saved(folder := tmp_path_factory.mktemp(family), family)
        report = pomona.export(folder, folder / "model.pte", backend=backend, **options)
        return Exported(report, pomona.load(report.file), model, processor)

    return export


@pytest.fixture(params=[*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in SLOW)], ids="-".join)
def each(request, exported):
    return exported(*request.param)


@pytest.fixture
def tiled(exported):
    return exported("idefics3", "mlx")


def test_several_images_get_transformers_answer_from_fully_delegated_methods(each):
    assert each.report.task.name == "image-text-to-text" and each.report.operators_outside == 0
    each.assert_answers([question("Look at", WIDE, "and", TALL, "What differs?")])


@pytest.mark.slow
@on_both
def test_smolvlm_gives_transformers_answer_about_a_photo(backend, tmp_path):
    name, photo = "HuggingFaceTB/SmolVLM-256M-Instruct", PIL.Image.fromarray(load_sample_image("china.jpg"))
    report = pomona.export(name, tmp_path / "model.pte", backend=backend, dtype="float32")
    assert report.ok and report.task.name == "image-text-to-text" and report.operators_outside == 0
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    messages = [question(photo.crop((0, 110, 640, 270)), "What is in this picture?")]
    tokens, logprobs = greedy(model, transformers.AutoProcessor.from_pretrained(name), messages, 16)
    answer = pomona.generate(pomona.load(report.file), messages, max_tokens=16, logprobs=True)
    assert answer.tokens == tokens and answer.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_a_text_after_an_image_is_answered_as_if_there_had_been_none(each):
    each.assert_answers([question("Look at", WIDE, "Why?")])
    each.assert_answers([question("Look at this long text, and at nothing else. Why?")])


def test_images_may_lie_beyond_the_first_window(each):
    each.assert_answers([question("a" * 500, WIDE, "b" * 60, TALL, "Why?")])


def test_a_follow_up_reuses_the_prefix_and_may_bring_another_image(each):
    chat = pomona.Chat(each.loaded)
    first = chat.send(question(WIDE, "What is it?")["content"], max_tokens=2)
    chat.messages[-1]["content"] = "A kite."
    for parts in (["Why?"], ["And this?", TALL]):
        answer = chat.send(question(*parts)["content"], max_tokens=6, logprobs=True)
        each.assert_answers(chat.messages[:-1], answer)
        chat.messages[-1]["content"] = "Yes."
        assert answer.reused_tokens >= first.prompt_tokens - 1


def test_only_an_equal_image_reuses_the_prefix(each):
    first = each.assert_answers([question("See", WIDE, "Why?")])
    assert each.assert_answers([question("See", WIDE.copy(), "Why?")]).reused_tokens >= first.prompt_tokens - 2
    assert each.assert_answers([question("See", OTHER, "Why?")]).reused_tokens < first.prompt_tokens - 12


def test_speculative_and_pipelined_decoding_give_the_same_tokens(each):
    messages = [question("abcabcabc", WIDE, "abcabc")]
    tokens, _ = greedy(each.model, each.processor, messages, 24)
    for options in ({"num_draft_tokens": 3, "draft": each.loaded}, {"num_draft_tokens": 3}, {"speculate": False}):
        assert pomona.generate(each.loaded, messages, max_tokens=24, **options).tokens == tokens


def test_an_apps_images_equal_the_processors_at_the_stated_setting(each):
    vision = each.report.task.vision
    messages = [question(picture(vision.resizing.height, vision.resizing.width), "Why?")]
    answer = pomona.generate(each.loaded, messages, max_tokens=6, logprobs=True, use_processor=False)
    each.assert_answers(messages, answer, **vision.processor_kwargs)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("idefics3", {"do_resize": False, "do_image_splitting": False}),  # Lanczos.
        ("gemma3", {}),  # Bilinear.
        pytest.param("llava", {}, marks=pytest.mark.slow),  # Bicubic, with a crop.
    ],
)
def test_the_engine_resizes_to_the_processors_very_bytes(exported, family, setting):
    loaded, random = exported(family, "mlx").loaded, np.random.default_rng(0)
    for size in [(7, 5), (32, 32), (32, 77), (33, 31), (480, 640), (1001, 90)]:
        noise = random.integers(256, size=(*size, 3), dtype=np.uint8)
        ways = {"use_processor": False}, {"processor_kwargs": setting}
        ours, theirs = (ImageCache(loaded).take("", {"images": [noise], **way})[1][0] for way in ways)
        assert ours == theirs, size


def test_a_chat_reads_and_encodes_an_image_once(tiled, tmp_path):
    WIDE.save(path := tmp_path / "a photo.png")
    chat = pomona.Chat(tiled.loaded)
    first = chat.send(question(path, "What is it?")["content"], max_tokens=2)
    path.unlink()
    assert chat.send("Why?", max_tokens=2).reused_tokens >= first.prompt_tokens


def test_processor_kwargs_and_a_plain_text_with_markers(tiled):
    messages, setting = [question(WIDE, "Why?")], {"do_image_splitting": False}
    options = {"max_tokens": 6, "logprobs": True, "processor_kwargs": setting}
    answer = tiled.assert_answers(messages, pomona.generate(tiled.loaded, messages, **options), **setting)
    assert pomona.generate(tiled.loaded, "u:(<image>)Why?;a:", images=[WIDE], **options).tokens == answer.tokens


def test_an_answer_about_an_image_follows_a_schema(tiled):
    schema = {"type": "object", "properties": {"sky": {"type": "boolean"}}, "required": ["sky"]}
    schema |= {"additionalProperties": False}
    assert pomona.generate(tiled.loaded, [question(WIDE, "Sky?")], schema=schema).parsed["sky"] in (True, False)


def test_a_marker_that_a_user_types_stays_text(tiled):
    plain, typed = (pomona.generate(tiled.loaded, [question(WIDE, x)], max_tokens=1) for x in ("(image)", "<image>"))
    assert typed.prompt_tokens == plain.prompt_tokens


def test_a_chat_goes_on_after_an_answer_that_has_the_image_token(tiled):
    chat, token = pomona.Chat(tiled.loaded), tiled.report.task.vision.token_id
    assert chat.send(question(WIDE, "Why?")["content"], max_tokens=2, logit_bias={token: 100}).tokens == [token] * 2
    answer = chat.send("Why?", max_tokens=6, logprobs=True)
    tiled.assert_answers(chat.messages[:-1], answer)


def test_the_command_takes_images(tiled, tmp_path, capfd):
    WIDE.save(path := tmp_path / "wide.png")
    expected = pomona.generate(tiled.loaded, [question(WIDE, WIDE, "Why?")], max_tokens=4)
    words = ["generate", tiled.report.file, "-p", "Why?", "--image", path, "--image", path, "--max-tokens", 4, "--json"]
    with pytest.raises(SystemExit) as ended:
        main([str(word) for word in words])
    assert not ended.value.code and f'"prompt_tokens":{expected.prompt_tokens}' in "".join(
        capfd.readouterr().out.split()
    )


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user", "content": [{"type": "image"}]}], {}, 'needs its "image"'),
        ([question("No place.")], {"images": [WIDE]}, "has 0 image tokens, and its images have"),
        ("<image><image>", {"images": [WIDE]}, r"marks 2 place\(s\) .* 1 image"),
        ([question(WIDE)], {"processor_kwargs": {"tiles": 1}}, "no option 'tiles'"),
        ([question(WIDE)], {"processor_kwargs": {"do_resize": False}, "use_processor": False}, "go with neither"),
        ([question(*[WIDE] * 40)], {}, "larger --max-context"),
    ],
)
def test_a_question_that_cannot_be_answered_says_why(tiled, prompt, options, message):
    with pytest.raises(PomonaError, match=message):
        pomona.generate(tiled.loaded, prompt, **options)


def test_the_text_half_is_exported_on_request_and_refuses_images(exported):
    half = exported("idefics3", task="text-generation", speculate=False, check=False)
    assert half.report.task.left_out == ["vision"]
    half.assert_answers([question("Why?")], pomona.generate(half.loaded, "u:Why?;a:", max_tokens=6, logprobs=True))
    with pytest.raises(PomonaError, match="takes no images"):
        pomona.generate(half.loaded, [question(WIDE, "Why?")])


@pytest.mark.parametrize(
    ("family", "reason"), [("paligemma", "processor changes more"), ("mistral3", "With --image-size")]
)
def test_a_model_whose_images_would_differ_is_refused_with_the_flag_for_its_text(tmp_path, family, reason):
    saved(tmp_path, family)
    with pytest.raises(PomonaError, match=f"{reason}.*--task text-generation"):
        import_pretrained(tmp_path)


def test_the_file_has_each_weight_once_and_no_path(each):
    data, weights = each.report.file.read_bytes(), dict(each.model.named_parameters())
    assert max(data.count(weight.numpy().tobytes()) for weight in weights.values() if weight.ndim == 2) == 1
    stored = Tokenizer.from_tensor(each.loaded.run("tokenizer")).processor_files
    assert "config.json" in stored and str(each.report.file.parent) not in str(stored)


def test_executorchs_own_runner_runs_the_text(each):
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    # The runner hands Python each token as a string, which part of a character cannot be.
    texts = ("the quick brown fox jumps over the lazy dog"[:end] for end in range(5, 40))
    answers = ((text, pomona.generate(each.loaded, text, max_tokens=1).text) for text in texts)
    text, expected = next(pair for pair in answers if pair[1].isalnum() and pair[1].isascii())
    runner = TextLLMRunner(str(each.report.file), str(each.report.file.with_name("tokenizer.json")))
    config = GenerationConfig(echo=False, max_new_tokens=1, temperature=0)
    runner.generate(f"<s>{text}", config, (pieces := []).append)
    assert pieces == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_half_precision_stays_near(exported, family):
    messages = [question(WIDE, "Why?")]
    files = exported(family, dtype="bfloat16"), exported(family, "mlx")
    half, full = (pomona.generate(x.loaded, messages, max_tokens=1, logprobs=True) for x in files)
    assert half.logprobs == pytest.approx(full.logprobs, abs=0.15)


@pytest.mark.slow
def test_with_one_image_size_python_prepares_images_as_an_app_does(exported):
    sized = exported("mistral3", image_size=(48, 96))
    messages = [question(picture(48, 96), "Why?")]
    answer = pomona.generate(sized.loaded, messages, max_tokens=6, logprobs=True)
    sized.assert_answers(messages, answer, **sized.report.task.vision.processor_kwargs)
    assert pomona.generate(sized.loaded, [question(TALL, "Why?")]).prompt_tokens == answer.prompt_tokens


@pytest.mark.slow
def test_a_quantized_model_stays_near_and_is_smaller(exported, tiled):
    small, messages = exported("idefics3", quantize="int8"), [question(WIDE, "Why?")]
    ours, exact = (pomona.generate(x.loaded, messages, max_tokens=1, logprobs=True) for x in (small, tiled))
    assert ours.logprobs == pytest.approx(exact.logprobs, abs=0.05) and small.report.size < tiled.report.size


def as_file(image, form, **options):
    image.save(data := io.BytesIO(), form, **options)
    return data.getvalue()


def test_each_form_of_an_image_gives_the_same_pixels(tmp_path):
    pixels, data = np.asarray(WIDE), as_file(WIDE, "PNG")
    (path := tmp_path / "no suffix").write_bytes(data)
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    channels_first = torch.tensor(pixels).permute(2, 0, 1)
    forms = path, str(path), data, url, WIDE.convert("RGBA"), WIDE.convert("CMYK"), pixels, pixels / 255
    for form in (*forms, pixels.astype(np.uint16) * 257, pixels.astype(int), channels_first, channels_first / 255):
        assert np.array_equal(read_image(form), pixels)


def test_a_photo_is_turned_upright():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise to show it.
    assert np.array_equal(read_image(as_file(WIDE.rotate(90, expand=True), "PNG", exif=exif)), WIDE)


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_grey_of_8_and_16_bits_keeps_its_shades(form):
    grey = np.asarray(WIDE.convert("L"))
    for values in (grey, grey.astype(np.uint16) * 257):
        assert np.array_equal(read_image(as_file(PIL.Image.fromarray(values), form)), np.stack([grey] * 3, -1))


def test_what_is_transparent_is_white():
    clear = PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0))
    for form in (clear, clear.convert("LA"), as_file(PIL.Image.new("P", (2, 2)), "GIF", transparency=0)):
        assert np.asarray(read_image(form)).min() == 255


@pytest.mark.slow
@pytest.mark.parametrize("use_processor", [True, False])
def test_a_photo_of_48_megapixels_gives_the_answer_of_a_small_copy(tiled, use_processor):
    large, small = (
        pomona.generate(tiled.loaded, [question(x, "Why?")], max_tokens=1, logprobs=True, use_processor=use_processor)
        for x in (as_file(picture(6000, 8000), "JPEG", quality=95), picture(600, 800))
    )
    assert large.tokens == small.tokens and large.logprobs == pytest.approx(small.logprobs, abs=0.02)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"Some text.", "not an image"),
        (b"", "not an image"),
        (as_file(WIDE, "JPEG")[:900], "cannot be read"),
        ("no such file.png", "no such file.png cannot be read: No such file"),
        ("https://example.com/a.png", "does not download"),
        (np.zeros((5, 5, 5)), "1, 3 or 4 channels"),
        (np.full((5, 5), np.nan), "values must be from 0"),
        (7, "not int"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_what_is_no_image_is_a_clear_error(source, message):
    with pytest.raises(PomonaError, match=message):
        read_image(source)
