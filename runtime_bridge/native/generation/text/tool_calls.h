// The tools that an answer may call, and the parser of its calls, for every format that tool_format.h can describe.
#pragma once

#include <optional>

#include "generation/options.h"
#include "generation/text/tool_format.h"

namespace pomona::generation {

struct Tool {
  std::string name;
  std::string parameters;  // A JSON Schema.
};

struct ToolCall {
  std::string id, name;
  std::string arguments;  // A JSON object.
};

// Those of the options' tools that `tool_choice` leaves.
std::vector<Tool> callable_tools(const Options& options);

// `text` is all that follows the form's trigger. None if it is not a list of calls. Ids go on from `earlier_calls`.
std::vector<ToolCall> parse_tool_calls(std::string_view text, const CallForm& form, const ValueSyntax& syntax,
                                       const std::vector<Tool>& tools, size_t earlier_calls);

}  // namespace pomona::generation
