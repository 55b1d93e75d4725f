#include "generation/text/detokenizer.h"

#include <utility>

namespace pomona::generation {
namespace {

constexpr size_t kContextTokens = 4;  // A character has up to 4 bytes, and a token has at least one.
constexpr size_t kMostPending = 64;   // So that a run of stray bytes is not decoded again and again.
constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// As transformers' `clean_up_tokenization_spaces` does, in this order.
constexpr std::pair<std::string_view, std::string_view> kTidied[] = {
    {" .", "."},     {" ?", "?"},   {" !", "!"},   {" ,", ","},     {" ' ", "'"},
    {" n't", "n't"}, {" 'm", "'m"}, {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
constexpr std::string_view kWithinTidied = " 'nvr";

std::string tidied(std::string text) {
  for (auto [from, to] : kTidied) {
    for (size_t at = 0; (at = text.find(from, at)) != text.npos; at += to.size()) text.replace(at, from.size(), to);
  }
  return text;
}

}  // namespace

std::string text_of(std::span<const Symbol> symbols, bool keeps_special) {
  std::string text;
  for (const Symbol& symbol : symbols) {
    if (keeps_special || !symbol.is_special) text += symbol.text;
  }
  return text;
}

Detokenizer::Detokenizer(const Tokenizer& tokenizer, const StoredTokenizer& stored, TokenSpan context,
                         bool tidies_spaces)
    : tokenizer_(tokenizer), stored_(stored), tidies_spaces_(tidies_spaces), context_(stored.without_special(context)) {
  context_.erase(context_.begin(), context_.end() - std::min(context_.size(), kContextTokens));
  // It has to start with a whole character, or its stray bytes would spoil those of the answer.
  while (!context_.empty() && (context_text_ = tokenizer_.decode(context_)).starts_with(kReplacement)) {
    context_.erase(context_.begin());
    context_text_.clear();
  }
}

Symbols Detokenizer::add(Token token) {
  auto special = stored_.special_tokens.find(token);
  if (special == stored_.special_tokens.end()) {
    pending_.push_back(token);
    decode_pending(pending_.size() >= kMostPending);
    return release(false);
  }
  Symbols symbols = finish();
  symbols.push_back({special->second, true});
  return symbols;
}

Symbols Detokenizer::finish() {
  decode_pending(true);
  return release(true);
}

void Detokenizer::decode_pending(bool is_last) {
  if (pending_.empty()) return;
  Tokens both = context_;
  both.insert(both.end(), pending_.begin(), pending_.end());
  const std::string text = tokenizer_.decode(both);
  if (!is_last && (text == context_text_ || text.ends_with(kReplacement))) return;
  std::string alone = context_.empty() ? text : tokenizer_.decode(pending_);
  // A stray byte can spoil the bytes before it, whose text has already been given.
  held_ += text.starts_with(context_text_) ? text.substr(context_text_.size()) : alone;
  context_ = std::exchange(pending_, {});
  context_text_ = std::move(alone);
}

Symbols Detokenizer::release(bool is_last) {
  size_t end = held_.size();
  if (tidies_spaces_ && !is_last) end = std::min(end, held_.find(' ', held_.find_last_not_of(kWithinTidied) + 1));
  const std::string text = held_.substr(0, end);
  held_.erase(0, end);
  Symbols symbols;
  for (char byte : tidies_spaces_ ? tidied(text) : text) symbols.push_back({std::string(1, byte)});
  return symbols;
}

}  // namespace pomona::generation
