#include "generation/text/control_tokens.h"

#include "core/error.h"
#include "generation/text/utf8.h"

namespace pomona::generation {

ControlTokenGuard::ControlTokenGuard(const TokenTexts& tokens, std::string_view request) : tokens_(tokens) {
  for (const std::string& token : tokens_) longest_ = std::max(longest_, token.size());
  for (int noncharacter = 0xFDD0; noncharacter <= 0xFDEF; ++noncharacter) {  // Unicode keeps them for such uses.
    escaped_marker_ = message("\\u", std::hex, noncharacter);
    marker_ = Json::parse('"' + escaped_marker_ + '"');
    if (request.find(marker_) == request.npos && request.find(escaped_marker_) == request.npos) return;
  }
  fail("The messages hold all the noncharacters from U+FDD0 to U+FDEF. Leave one out.");
}

void ControlTokenGuard::mark(Json& value) const {
  if (value.is_string()) {
    value = marked(value.get_ref<const std::string&>(), true);
  } else if (value.is_array()) {
    for (Json& each : value) mark(each);
  } else if (value.is_object()) {
    Json::object_t members;
    for (auto& [key, each] : value.get_ref<Json::object_t&>()) {
      const bool is_label = each.is_string() && (key == "role" || key == "type");  // A template compares it.
      is_label ? void(each = marked(each.get<std::string>(), false)) : mark(each);
      members.emplace_back(marked(key, false), std::move(each));
    }
    value = std::move(members);
  }
}

// With `may_go_on`, the start of a token at the text's end is marked too, since the next part may complete it.
std::string ControlTokenGuard::marked(std::string_view text, bool may_go_on) const {
  const std::string_view trimmed = without_trailing_space(text);  // As a template may trim it.
  std::string result;
  for (size_t at = 0; at < trimmed.size();) {
    const std::string_view character = first_character(text.substr(at));
    result += character;
    if (token_length_at(text.substr(at)) || (may_go_on && starts_a_token(trimmed.substr(at)))) result += marker_;
    at += character.size();
  }
  return result.append(text.substr(trimmed.size()));
}

// That of the longest token with which `text` starts, or 0.
size_t ControlTokenGuard::token_length_at(std::string_view text) const {
  size_t found = 0;
  for (size_t length = 1; length <= text.size() && starts_a_token(text.substr(0, length)); ++length) {
    if (tokens_.contains(text.substr(0, length))) found = length;
  }
  return found;
}

bool ControlTokenGuard::starts_a_token(std::string_view text) const {
  const auto next = tokens_.lower_bound(text);
  return next != tokens_.end() && next->starts_with(text);
}

Tokens ControlTokenGuard::encode(const Tokenizer& tokenizer, std::string_view rendered) const {
  std::string text;
  std::vector<size_t> marks;
  while (!rendered.empty()) {
    const size_t marker = rendered.starts_with(marker_)           ? marker_.size()
                          : rendered.starts_with(escaped_marker_) ? escaped_marker_.size()
                                                                  : 0;
    marker ? marks.push_back(text.size()) : text.push_back(rendered[0]);
    rendered.remove_prefix(std::max<size_t>(marker, 1));
  }
  // A mark that is inside no token splits nothing, so a prompt with no such token is encoded as one text.
  std::erase_if(marks, [&](size_t mark) {
    for (size_t start = mark - std::min(mark, longest_); start < mark; ++start) {
      if (start + token_length_at(std::string_view(text).substr(start)) > mark) return false;
    }
    return true;
  });
  marks.push_back(text.size());
  Tokens tokens = tokenizer.encode(text.substr(0, marks[0]), false);
  for (size_t i = 1; i < marks.size(); ++i) {
    const Tokens more = encode_continuation(tokenizer, text.substr(marks[i - 1], marks[i] - marks[i - 1]));
    tokens.insert(tokens.end(), more.begin(), more.end());
  }
  return tokens;
}

}  // namespace pomona::generation
