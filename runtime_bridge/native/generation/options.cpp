#include "generation/options.h"

#include <cmath>

#include "core/error.h"

namespace pomona::generation {
namespace {

constexpr int64_t kMostBeams = 64, kMostTopLogprobs = 1024;
constexpr double kLargestPenalty = 1e6;  // Beyond it, or its inverse, a penalized logit overflows.

template <typename T, typename Holds>
void require(const char* name, const std::optional<T>& value, const std::string& range, Holds holds) {
  if (value && !holds(*value)) fail(name, " must be ", range, ", not ", *value, ".");
}

}  // namespace

void Options::validate() const {
  require("max_tokens", max_tokens, "1 or more", [](auto x) { return x >= 1; });
  require("temperature", temperature, "0 or more", [](auto x) { return x >= 0 && std::isfinite(x); });
  require("top_k", top_k, "0 or more", [](auto x) { return x >= 0; });
  require("top_p", top_p, "above 0 and at most 1", [](auto x) { return x > 0 && x <= 1; });
  require("min_p", min_p, "from 0 to 1", [](auto x) { return x >= 0 && x <= 1; });
  require("repetition_penalty", repetition_penalty, message("from ", 1 / kLargestPenalty, " to ", kLargestPenalty),
          [](auto x) { return x >= 1 / kLargestPenalty && x <= kLargestPenalty; });
  require("num_beams", num_beams, message("from 1 to ", kMostBeams), [](auto x) { return x >= 1 && x <= kMostBeams; });
  require("logprobs", logprobs, message("from 0 to ", kMostTopLogprobs),
          [](auto x) { return x >= 0 && x <= kMostTopLogprobs; });
  require("num_draft_tokens", num_draft_tokens, "0 or more", [](auto x) { return x >= 0; });
  if (std::ranges::count(stop, "")) fail("stop must be a text that is not empty, or a list of those.");
  if (regex && (schema || chat.tools)) fail("regex goes with neither a schema nor tools.");
  if (!chat.tools && tool_choice != "auto" && tool_choice != "none") fail("tool_choice needs tools.");
  for (auto [token, bias] : logit_bias) {
    if (!(bias < INFINITY)) fail("The logit_bias of token ", token, " must be finite or -inf, not ", bias, ".");
  }
}

}  // namespace pomona::generation
