#include "generation/text/response.h"

#include <utility>

#include "core/error.h"
#include "generation/text/utf8.h"

namespace pomona::generation {
namespace {

bool is_space(const Symbol& symbol) { return !symbol.is_special && kWhiteSpace.find(symbol.text) != kWhiteSpace.npos; }

}  // namespace

// A grammar judges the tokens' own bytes, so the text of a constrained answer must neither lose a space nor be tidied.
Response::Response(const Tokenizer& tokenizer, const StoredTokenizer& stored, const EncodedPrompt& prompt,
                   bool continues, const Options& options, std::vector<std::string> stop_strings)
    : format_(stored.tool_format),
      tools_(callable_tools(options)),
      earlier_calls_(prompt.earlier_calls),
      has_schema_(options.schema),
      has_regex_(options.regex),
      detokenizer_(tokenizer, stored, continues || options.is_constrained() ? TokenSpan(prompt.tokens) : TokenSpan(),
                   stored.tidies_spaces && !options.is_constrained()),
      stops_(std::move(stop_strings)),
      section_(prompt.reasoning == Reasoning::kOpen ? Section::kReasoning : Section::kText) {
  const bool follows_marker = prompt.reasoning == Reasoning::kOpen || prompt.reasoning == Reasoning::kClosed;
  skips_space_ = has_schema_ || (!continues && !has_regex_ && (follows_marker || options.is_constrained()));
  if (prompt.reasoning != Reasoning::kNone) {
    for (const auto& [text, section] : stored.markers) markers_.push_back({text, section});
  }
  for (const CallForm& form : format_.forms) {
    if (!tools_.empty() && !form.trigger.empty()) markers_.push_back({form.trigger, Section::kToolCalls, &form});
  }
  std::vector<std::string> texts;
  for (const Marker& marker : markers_) texts.push_back(marker.text);
  sections_ = Scanner(std::move(texts));
}

ResponseText Response::finish(bool is_whole) {
  ResponseText added = read(detokenizer_.finish(), true);
  is_whole &= !has_met_stop_string_;
  if (form_ && is_whole) tool_calls_ = parse_tool_calls(calls_text_, *form_, format_.syntax, tools_, earlier_calls_);
  if (form_ && tool_calls_.empty()) {
    if (has_schema_ && form_->trigger.empty()) {  // The schema's object starts as a call does.
      all_.text = added.text = calls_text_;
    } else if (is_whole) {
      fail("The model's tool call cannot be read: ", calls_text_);
    }
  }
  if (has_schema_ && is_whole && tool_calls_.empty()) json_ = all_.text;
  return added;
}

ResponseText Response::read(const Symbols& symbols, bool is_last) {
  stops_.add(symbols);
  const Scanner::Found stop = stops_.take(is_last);
  has_met_stop_string_ = stop.pattern.has_value();
  sections_.add(stop.before);
  ResponseText added;
  while (true) {
    const Scanner::Found found = sections_.take(is_last || has_met_stop_string_);
    for (const Symbol& symbol : found.before) append(symbol, added);
    if (!found.pattern) break;
    meet(markers_[*found.pattern], added);
  }
  all_.text += added.text;
  all_.reasoning += added.reasoning;
  return added;
}

// A marker is only text inside a call or a constrained text, and so is a call that the reasoning mentions.
void Response::meet(const Marker& marker, ResponseText& added) {
  const bool is_verbatim = form_ || ((has_schema_ || has_regex_) && !content_.empty());
  if (is_verbatim || (marker.form && section_ == Section::kReasoning)) return append({marker.text}, added);
  section_ = marker.section;
  form_ = marker.form;
  skips_space_ = !form_;
  held_space_.clear();
}

void Response::append(const Symbol& symbol, ResponseText& added) {
  const bool is_regex_text = has_regex_ && section_ == Section::kText;  // It may start with a space of its own.
  if (skips_space_ && (is_regex_text ? symbol.text == "\n" : is_space(symbol) || symbol.is_special)) return;
  skips_space_ = false;
  for (const CallForm& form : format_.forms) {  // A call with no trigger is the whole answer.
    const bool may_start = form.trigger.empty() && section_ == Section::kText && content_.empty() && !tools_.empty();
    if (may_start && form.opening.starts_with(symbol.text)) section_ = Section::kToolCalls, form_ = &form;
  }
  if (section_ == Section::kToolCalls) {
    calls_text_ += symbol.text;
  } else if (is_space(symbol) && (section_ == Section::kReasoning || (!tools_.empty() && !has_schema_))) {
    held_space_ += symbol.text;
  } else if (section_ == Section::kText) {
    for (char space : std::exchange(held_space_, "")) append_text({std::string(1, space)}, added);
    append_text(symbol, added);
  } else if (!symbol.is_special) {
    added.reasoning += std::exchange(held_space_, "") + symbol.text;
  }
}

void Response::append_text(const Symbol& symbol, ResponseText& added) {
  content_.push_back({symbol.text, symbol.is_special && !has_schema_ && !has_regex_});
  if (!content_.back().is_special) added.text += symbol.text;
}

std::string Response::content() const {
  auto is_text = [](const Symbol& symbol) { return !symbol.is_special; };
  const auto first = std::ranges::find_if(content_, is_text);
  const auto last = std::find_if(content_.rbegin(), content_.rend(), is_text).base();
  const bool has_parts = first < last && !std::all_of(first, last, is_text);
  return has_parts ? text_of(std::span(content_.begin(), last), true) : all_.text;
}

}  // namespace pomona::generation
