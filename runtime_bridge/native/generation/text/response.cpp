#include "generation/text/response.h"

#include <utility>

namespace pomona::generation {
namespace {

constexpr size_t kOpeningTokens = 16;  // More than a template writes after the last message.
constexpr std::string_view kSpace = " \t\r\n";

bool is_space(const Symbol& symbol) { return !symbol.is_special && kSpace.find(symbol.text) != kSpace.npos; }

std::vector<std::string> texts_of(const std::vector<std::pair<std::string, Section>>& markers) {
  std::vector<std::string> texts;
  for (const auto& [text, section] : markers) texts.push_back(text);
  return texts;
}

}  // namespace

Response::Response(const Tokenizer& tokenizer, const StoredTokenizer& stored, TokenSpan prompt, Kind kind,
                   std::vector<std::string> stop_strings)
    : detokenizer_(tokenizer, stored, kind == Kind::kContinuation ? prompt : TokenSpan()),
      stops_(std::move(stop_strings)),
      markers_(kind == Kind::kChat ? stored.markers : decltype(markers_)()),
      sections_(texts_of(markers_)) {
  if (markers_.empty()) return;
  // A template may open the reasoning itself.
  std::string opening = tokenizer.decode(prompt.last(std::min(prompt.size(), kOpeningTokens)));
  opening.erase(opening.find_last_not_of(kSpace) + 1);
  for (const auto& [marker, section] : markers_) {
    if (opening.ends_with(marker)) section_ = section, skips_space_ = true;
  }
}

ResponseText Response::read(const Symbols& symbols, bool is_last) {
  stops_.add(symbols);
  const Scanner::Found stop = stops_.take(is_last);
  has_met_stop_string_ = stop.pattern.has_value();
  sections_.add(stop.before);
  ResponseText added;
  while (true) {
    const Scanner::Found found = sections_.take(is_last || has_met_stop_string_);
    append(found.before, added);
    if (!found.pattern) break;
    section_ = markers_[*found.pattern].second;
    skips_space_ = true;
    held_space_.clear();
  }
  all_.text += added.text;
  all_.reasoning += added.reasoning;
  return added;
}

void Response::append(const Symbols& symbols, ResponseText& added) {
  for (const Symbol& symbol : symbols) {
    if (skips_space_ && (is_space(symbol) || symbol.is_special)) continue;
    skips_space_ = false;
    if (section_ == Section::kText) {
      content_.push_back(symbol);
      if (!symbol.is_special) added.text += symbol.text;
    } else if (is_space(symbol)) {
      held_space_ += symbol.text;
    } else if (!symbol.is_special) {
      added.reasoning += std::exchange(held_space_, "") + symbol.text;
    }
  }
}

std::string Response::content() const {
  auto is_text = [](const Symbol& symbol) { return !symbol.is_special; };
  const auto first = std::ranges::find_if(content_, is_text);
  const auto last = std::find_if(content_.rbegin(), content_.rend(), is_text).base();
  const bool has_parts = first < last && !std::all_of(first, last, is_text);
  return has_parts ? text_of(std::span(content_.begin(), last), true) : all_.text;
}

}  // namespace pomona::generation
