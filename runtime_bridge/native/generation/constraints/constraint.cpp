#include "generation/constraints/constraint.h"

#include <bit>
#include <cmath>
#include <deque>
#include <functional>

#include "core/error.h"
#include "generation/constraints/answer_grammar.h"
#include "generation/constraints/vocabulary.h"

namespace pomona::generation {
namespace {

constexpr double kPriorOfLastToken = 0.8;

template <typename Visit>
void for_each_token(const Mask& mask, Visit visit) {
  for (size_t word = 0; word < mask.size(); ++word) {
    for (uint32_t bits = mask[word]; bits; bits &= bits - 1) visit(Token(32 * word + std::countr_zero(bits)));
  }
}

// It sees only tokens that have been accepted, so it never rolls back.
//
// Text that the grammar forces gets the tokens that the tokenizer gives it, as in the model's training. The last of
// them is left to the model, since a longer one may also cover what follows: ` true` is one token, and not two.
class Constraint final : public LogitRule {
 public:
  // The grammar that takes over if the answer starts with that text, or none.
  using Successor = std::function<std::optional<std::string>(const std::string& answer)>;

  Constraint(Engine engine, const std::string& ebnf, size_t prompt_length, Successor successor)
      : engine_(std::move(engine)),
        vocabulary_(engine_.vocabulary()),
        matcher_(vocabulary_.matcher(ebnf)),
        successor_(std::move(successor)),
        prompt_length_(prompt_length),
        length_(prompt_length),
        mask_((vocabulary_.size() + 31) / 32) {}

  std::optional<Token> forced(TokenSpan text) override {
    follow(text);
    return forced_;
  }

  // The last token of the forced text, if that is due.
  std::optional<Token> likely(TokenSpan text) {
    follow(text);
    return forced_ || planned_.empty() ? std::nullopt : std::optional(planned_.front());
  }

  void apply(std::span<float> logits, TokenSpan text) override {
    if (forced(text)) return forcing(*forced_, text.size())->apply(logits, text);
    for (size_t start = 0; start < logits.size(); start += 32) {
      const uint32_t bits = start / 32 < mask_.size() ? mask_[start / 32] : 0;
      if (bits == UINT32_MAX) continue;
      for (size_t i = 0; i < std::min<size_t>(32, logits.size() - start); ++i) {
        if (!(bits >> i & 1)) logits[start + i] = -INFINITY;
      }
    }
    if (std::ranges::none_of(logits, [](float logit) { return logit > -INFINITY; })) {
      fail("No token can come next: logit_bias or the model's own settings ban each one that the grammar allows.");
    }
  }

 private:
  void follow(TokenSpan text) {
    if (is_current_ && length_ == text.size()) return;
    for (; length_ < text.size(); ++length_) accept(text[length_]);
    if (const auto ebnf = successor_ ? successor_(answer_) : std::nullopt) {
      matcher_ = vocabulary_.matcher(*ebnf), successor_ = nullptr;
      for (Token token : text.subspan(prompt_length_)) matcher_->accept(token);
      planned_.clear();
    }
    if (planned_.empty()) plan();
    forced_ = planned_.size() > 1 ? planned_.front() : fill_mask();
    is_current_ = true;
  }

  void accept(Token token) {
    if (!matcher_->accept(token)) fail("The grammar library refused the token ", token, ", which it had allowed.");
    answer_ += vocabulary_.bytes(token);
    utf8_ = state_after(utf8_, vocabulary_.bytes(token));
    planned_.size() > 1 ? planned_.pop_front() : planned_.clear();
  }

  void plan() {
    if (utf8_ != Utf8State::kWhole) return;
    std::string text = matcher_->forced_text();
    while (state_after(Utf8State::kWhole, text) != Utf8State::kWhole) text.pop_back();
    if (text.empty()) return;
    // A tokenizer may normalize the text, or take part of it for a special token. Then the mask alone leads the way.
    std::string_view rest = text;
    for (size_t token : encode_continuation(engine_.tokenizer(), text)) {
      if (token >= vocabulary_.size() || vocabulary_.bytes(token).empty() ||
          !rest.starts_with(vocabulary_.bytes(token)))
        break;
      rest.remove_prefix(vocabulary_.bytes(token).size());
      planned_.push_back(token);
    }
  }

  // Returns the next token if the model has no choice. Which stop token ends the answer is none.
  std::optional<Token> fill_mask() {
    matcher_->fill_mask(mask_);
    std::ranges::transform(mask_, vocabulary_.valid_after(utf8_), mask_.begin(), std::bit_and());
    if (!planned_.empty()) {
      const size_t least = vocabulary_.bytes(planned_.front()).size();
      for_each_token(mask_, [&](Token token) {
        if (vocabulary_.bytes(token).size() < least) mask_[token / 32] &= ~(1u << token % 32);
      });
    }
    const Tokens& stop_ids = engine_.decoding().stop_ids;
    size_t count = 0;
    for (uint32_t bits : mask_) count += std::popcount(bits);
    if (!count) fail("No token of ", engine_.name(), " can continue the answer within its schema or regex.");
    if (count > stop_ids.size()) return std::nullopt;
    Tokens allowed;
    for_each_token(mask_, [&](Token token) { allowed.push_back(token); });
    const bool has_ended = std::ranges::all_of(allowed, [&](Token token) { return contains(stop_ids, token); });
    return count == 1 || has_ended ? std::optional(allowed[0]) : std::nullopt;
  }

  Engine engine_;
  const Vocabulary& vocabulary_;
  std::unique_ptr<Matcher> matcher_;
  Successor successor_;
  size_t prompt_length_, length_;  // The second is that of the text that the matcher has seen.
  std::string answer_;
  Utf8State utf8_ = Utf8State::kWhole;
  std::deque<Token> planned_;  // The tokens of the forced text that are still to come.
  // What may follow, once `is_current_`: one token, or else those of the mask.
  std::optional<Token> forced_;
  Mask mask_;
  bool is_current_ = false;
};

// Proposes the last token of a forced text, so that the pass which reads the others also looks beyond it.
class LastForcedToken final : public Drafter {
 public:
  explicit LastForcedToken(Constraint& constraint) : constraint_(constraint) {}

  std::string name() const override { return "grammar"; }

  std::vector<double> acceptance(TokenSpan text, size_t count) override {
    return std::vector(count && constraint_.likely(text) ? 1 : 0, rate_.value());
  }

  Tokens draft(TokenSpan text, size_t) override { return {*constraint_.likely(text)}; }

  void observe(TokenSpan text, std::optional<Token> proposed) override {
    if (proposed) rate_.observe(*proposed == text.back());
  }

 private:
  Constraint& constraint_;
  AcceptanceRate rate_{kPriorOfLastToken};
};

}  // namespace

void constrain(Request& request, const Engine& engine, const Options& options, Reasoning reasoning, bool is_message) {
  const StoredTokenizer& stored = engine.stored_tokenizer();
  if (engine.task().encoding)
    fail(engine.name(), " is an encoder-decoder model, which takes no schema, regex or tools.");
  if (options.num_beams > 1) fail("num_beams goes with neither a schema, a regex nor tools.");
  if (options.chat.tools.value_or("[]") != "[]" && stored.tool_format.forms.empty()) {
    fail(engine.name(), " has no known format of tool calls. Its chat template has no tools, or writes calls in a way ",
         "that pomona cannot parse, or the file was exported by pomona 0.3 or older.");
  }
  // A regex may match the reasoning's marker too, and then nothing would hold the text after the reasoning to it.
  Constraint::Successor successor = [options, &stored](const std::string& answer) -> std::optional<std::string> {
    for (const auto& [marker, section] : stored.markers) {
      if (section == Section::kReasoning && answer.starts_with(marker))
        return answer_grammar_from(marker, options, stored);
    }
    return std::nullopt;
  };
  if (!options.regex || reasoning == Reasoning::kNone || reasoning == Reasoning::kOpen) successor = nullptr;
  const std::string ebnf =
      answer_grammar(options, stored, reasoning, !is_message || engine.vocabulary().is_sentencepiece());
  auto constraint = std::make_unique<Constraint>(engine, ebnf, request.prompt.size(), std::move(successor));
  request.drafters.push_back(std::make_unique<LastForcedToken>(*constraint));
  request.rules.push_back(std::move(constraint));
}

}  // namespace pomona::generation
