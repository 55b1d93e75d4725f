// The grammar of a JSON Schema's values, written as JSON or as a tool call's arguments.
//
// xgrammar has a converter of its own, which does not serve: it ignores keywords silently, lets a string with a
// maxLength or a non-ASCII pattern hold characters that JSON forbids, and cannot fix the separators of a tool call.
#pragma once

#include "generation/constraints/grammar.h"
#include "generation/text/tool_format.h"

namespace pomona::generation {

// Adds the rules to `grammar`. It fails, and calls the schema `name`, if that is not supported or nothing satisfies it.
Expression add_schema(Grammar& grammar, const std::string& schema, const ValueSyntax& syntax, const std::string& name);

}  // namespace pomona::generation
