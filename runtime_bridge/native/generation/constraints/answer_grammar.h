// The grammar of a whole answer: any reasoning, and then a schema's value, a regex's match, text or tool calls.
#pragma once

#include "generation/text/prompts.h"

namespace pomona::generation {

// In EBNF. text/response.cpp reads what it allows. With `may_start_with_space`, a value or a call may follow one.
std::string answer_grammar(const Options& options, const StoredTokenizer& stored, Reasoning reasoning,
                           bool may_start_with_space);

// The same for an answer that has begun with that marker of its reasoning.
std::string answer_grammar_from(const std::string& marker, const Options& options, const StoredTokenizer& stored);

}  // namespace pomona::generation
