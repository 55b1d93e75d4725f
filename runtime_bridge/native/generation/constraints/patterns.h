// Regular expressions in a grammar: a caller's own, and those of JSON Schema's string formats.
#pragma once

#include "generation/constraints/grammar.h"

namespace pomona::generation {

// It matches a whole text. In a JSON string it matches no character that would need an escape.
Expression regex(std::string_view pattern, bool is_in_json_string = false);

// Without its anchors. It fails on what xgrammar would ignore or misread, and calls the pattern `name`.
std::string checked_pattern(std::string_view pattern, const std::string& name, bool is_in_json_string = false);

// Each of its matches has the format, though not each text of the format matches.
std::optional<std::string> pattern_of_format(const std::string& format);

}  // namespace pomona::generation
