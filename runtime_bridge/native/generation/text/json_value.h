// JSON whose objects keep the order of their keys, which both a chat template and a schema's answer follow.
#pragma once

#include <nlohmann/json.hpp>

namespace pomona::generation {

using Json = nlohmann::ordered_json;

}  // namespace pomona::generation
