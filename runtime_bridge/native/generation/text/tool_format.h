// How a model writes a tool call. Export learns it from the chat template: compile_specs/tokenizer.py explains each
// part.
#pragma once

#include <string>
#include <vector>

namespace pomona::generation {

// The defaults are JSON's.
struct ValueSyntax {
  std::string comma = ", ", colon = ": ";
  std::string quote;  // If set, it stands on both sides of a string, which has no escapes, and keys are bare.
  std::string before_key, after_key, after_value;  // If set, they enclose each argument, and its string is bare.
  bool sorts_keys = false;

  bool has_tags() const { return !before_key.empty(); }
};

// trigger, opening, NAME, middle, ARGUMENTS, then any number of (separator, NAME, middle, ARGUMENTS), and closing.
struct CallForm {
  std::string trigger, opening, middle, separator, closing;
};

struct ToolFormat {
  std::vector<CallForm> forms;  // None if the format is unknown.
  ValueSyntax syntax;
};

}  // namespace pomona::generation
