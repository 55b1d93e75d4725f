// The numbers that a schema allows, as a regular expression.
#pragma once

#include <optional>
#include <string>

#include "generation/text/json_value.h"

namespace pomona::generation {

// None if there is no such number. Each fits a double, and an integer fits 64 bits unless a bound asks for more.
// `name` stands for the schema in an error.
std::optional<std::string> number_pattern(const Json& schema, bool is_integer, const std::string& name);

}  // namespace pomona::generation
