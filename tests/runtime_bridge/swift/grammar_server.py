"""Python's xgrammar, for PythonGrammar.swift. A handle is a place in `objects`, and is never 0."""

import xgrammar
from serving import serve

objects = [None]


def keep(made):
    objects.append(made)
    return [len(objects) - 1]


def make_compiler(*vocabulary, ids):
    return keep(xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(list(vocabulary), stop_token_ids=ids)))


def make_matcher(handle, text):
    return keep(xgrammar.GrammarMatcher(objects[handle].compile_grammar(text)))


def fill_mask(handle, number):
    mask = xgrammar.allocate_token_bitmask(1, 32 * number)
    objects[handle].fill_next_token_bitmask(mask)
    return [mask[0].tolist()]


def accept(handle, number):
    return [objects[handle].accept_token(number)]


def forced_text(handle):
    try:
        return [list(objects[handle].find_jump_forward_string().encode())]
    except UnicodeDecodeError as error:  # It ends within a character.
        return [list(error.object)]


serve(make_compiler, make_matcher, fill_mask, accept, forced_text)
