"""Python's `tokenizers` and transformers' Jinja, for PythonTokenizer.swift."""

import json

import tokenizers
from serving import serve
from transformers.utils.chat_template_utils import _compile_jinja_template

loaded = []


def load(text):
    loaded.append(tokenizer := tokenizers.Tokenizer.from_str(text))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return [len(loaded) - 1]


def encode(handle, text, special):
    return [loaded[handle].encode(text, add_special_tokens=special).ids]


def decode(handle, ids):
    return [loaded[handle].decode(ids, skip_special_tokens=False)]


def render(text, variables):
    return [_compile_jinja_template(text).render(json.loads(variables))]


serve(load, encode, decode, render)
