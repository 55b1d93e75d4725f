"""The one reader of a model's generation settings. Each that can change an answer is honoured, or refused by name."""

from dataclasses import replace
from typing import Any

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pomona.compile_specs.task import Beams, Decoding, Rules, Speech
from pomona.errors import PomonaError
from pomona.frontends.hub.checkpoint import Pretrained, Processor
from pomona.frontends.hub.generation.templates import end_of_turn

# The settings that the engine lacks, each with the value at which it does nothing.
UNSUPPORTED = {
    "condition_on_prev_tokens": False,
    "constraints": None,
    "diversity_penalty": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "max_time": None,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "watermarking_config": None,
}
UNSUPPORTED_IN_SAMPLING = {"epsilon_cutoff": 0, "eta_cutoff": 0, "num_beams": 1, "top_h": None, "typical_p": 1}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # transformers' own defaults.
_EARLY_STOPPING = {True: "always", False: "heuristic", "never": "never"}


class Settings:
    def __init__(self, name: str, model: Pretrained) -> None:
        self._name, self._model = name, model
        unsupported = UNSUPPORTED | (UNSUPPORTED_IN_SAMPLING if self._get("do_sample") else {})
        if self._get("num_beams", 1) > 1:
            unsupported |= {"renormalize_logits": False}
        for key, neutral in unsupported.items():
            if self._get(key, neutral) != neutral:
                self._refuse(key)

    def decoding(self, sizes: Decoding, tokenizer: Processor | None) -> Decoding:
        """`sizes` with the settings added."""
        sampling = {"repetition_penalty": 1.0, **(_SAMPLING if self._get("do_sample") else {})}
        stop_strings = _listed(self._get("stop_strings"))
        if stop_strings and not hasattr(tokenizer, "backend_tokenizer"):
            self._refuse("stop_strings", "needs a tokenizer.json")
        early_stopping = _EARLY_STOPPING[self._get("early_stopping", False)]
        return replace(
            sizes,
            stop_ids=self._stop_ids(tokenizer),
            stop_strings=stop_strings,
            max_new_tokens=self._get("max_new_tokens"),
            max_length=self._get("max_length"),
            sampling={key: self._get(key, default) for key, default in sampling.items()},
            rules=self._rules(),
            beams=Beams(self._get("num_beams", 1), self._get("length_penalty", 1.0), early_stopping),
        )

    def start_id(self) -> int:
        """Of an encoder-decoder's answer."""
        start = self._get("decoder_start_token_id", self._get("bos_token_id"))
        if not isinstance(start, int):
            raise PomonaError(f"{self._name} does not say which token starts an answer. Set decoder_start_token_id.")
        return start

    def speech(self, extractor: Processor) -> Speech:
        if self._get("no_timestamps_token_id") is None:
            raise PomonaError(
                f"{self._name} does not name Whisper's special tokens. Give it the generation_config.json of the model "
                "that it was tuned from."
            )
        tokens = self._get("lang_to_id", {}) if self._get("is_multilingual", True) else {}
        languages = {token.strip("<|>"): number for token, number in tokens.items()}
        languages |= {full: languages[code] for full, code in TO_LANGUAGE_CODE.items() if code in languages}
        language_id, task_id = self._language_and_task(languages) if languages else (None, None)
        return Speech(
            extractor.sampling_rate,
            extractor.n_samples,
            extractor.hop_length,
            reach=extractor.n_fft // 2,
            tick=extractor.n_samples // self._model.config.max_source_positions,
            no_timestamps_id=self._get("no_timestamps_token_id"),
            max_first_timestamp=self._get("max_initial_timestamp_index"),
            task_id=task_id,
            languages=languages,
            language_id=language_id,
            has_timestamps=bool(self._get("return_timestamps")),
            no_speech_threshold=self._get("no_speech_threshold", Speech.no_speech_threshold),
            logprob_threshold=self._get("logprob_threshold", Speech.logprob_threshold),
        )

    def _get(self, key: str, default: Any = None) -> Any:
        value = getattr(self._model.generation_config, key, None)
        return default if value is None else value

    def _refuse(self, key: str, reason: str = "pomona cannot follow") -> None:
        raise PomonaError(
            f"{self._name} has the generation setting {key}={self._get(key)!r}, which {reason}. Remove it from "
            "generation_config.json in a copy of the model, and export that."
        )

    def _stop_ids(self, tokenizer: Processor | None) -> list[int]:
        found = [
            *_listed(self._get("eos_token_id")),
            *([tokenizer.eos_token_id, end_of_turn(tokenizer)] if tokenizer else []),
        ]
        return [each for each in dict.fromkeys(found) if each is not None]

    def _rules(self) -> Rules:
        ends, decay = _listed(self._get("eos_token_id")), self._get("exponential_decay_length_penalty")
        biases = self._get("sequence_bias", [])
        rules = Rules(
            forced_first=self._get("forced_bos_token_id"),
            forced_last=min(_listed(self._get("forced_eos_token_id")), default=None),
            suppressed=[*self._get("suppress_tokens", [])],
            suppressed_first=[*self._get("begin_suppress_tokens", [])],
            min_length=self._get("min_length", 0) if self._get("min_new_tokens") is None else 0,
            min_new_tokens=self._get("min_new_tokens", 0),
            no_repeat_ngram=self._get("no_repeat_ngram_size", 0),
            source_no_repeat_ngram=self._get("encoder_no_repeat_ngram_size", 0),
            source_repetition_penalty=self._get("encoder_repetition_penalty", 1.0),
            bad_words=[[*word] for word in self._get("bad_words_ids", []) if len(word) > 1 or word[0] not in ends],
            sequence_bias=[([*ids], bias) for ids, bias in (biases.items() if isinstance(biases, dict) else biases)],
            length_decay=decay and (decay[0], decay[1]),
        )
        vocabulary = len(self._model.get_output_embeddings().weight) if rules.bad_words or rules.sequence_bias else 0
        for key, words in ("bad_words_ids", rules.bad_words), ("sequence_bias", [x for x, _ in rules.sequence_bias]):
            if not all(0 <= token < vocabulary for word in words for token in word):
                self._refuse(key, f"names a token beyond the model's {vocabulary}")
        return rules

    def _language_and_task(self, languages: dict[str, int]) -> tuple[int | None, int]:
        """Whisper's tokens for them. With no language, it is detected."""
        tasks, language, task = self._get("task_to_id", {}), self._get("language"), self._get("task")
        if language is None and task is None:  # Older checkpoints list the tokens by their places.
            forced = dict(
                self._get("forced_decoder_ids") or getattr(self._model.config, "forced_decoder_ids", None) or ()
            )
            known = {None, *languages.values(), *tasks.values(), self._get("no_timestamps_token_id")}
            if not known.issuperset(forced.values()):
                self._refuse("forced_decoder_ids", "has a token that is neither a language nor a task")
            language_id = next((each for each in forced.values() if each in languages.values()), None)
            return language_id, next((each for each in forced.values() if each in tasks.values()), tasks["transcribe"])
        spelled = str(language).lower().strip("<|>")
        if language is not None and spelled not in languages:
            self._refuse("language", "is none of its languages")
        if (task or "transcribe") not in tasks:
            self._refuse("task", "is none of its tasks")
        return languages.get(spelled), tasks[task or "transcribe"]


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [*value] if isinstance(value, list | tuple) else [value]
