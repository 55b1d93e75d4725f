#include "generation/decoding/rules.h"

#include <cmath>
#include <functional>

#include "core/error.h"

namespace pomona::generation {
namespace {

using Row = std::span<float>;

// A function that applies while the text's length is from `first` up to, and without, `stop`.
class Rule final : public LogitRule {
 public:
  using Edit = std::function<void(Row, TokenSpan)>;

  explicit Rule(Edit edit, size_t first = 0, size_t stop = SIZE_MAX)
      : edit_(std::move(edit)), first_(first), stop_(stop) {}

  bool needs_host_after(size_t length) const override { return first_ <= length && length < stop_; }
  void apply(Row logits, TokenSpan text) override {
    if (needs_host_after(text.size())) edit_(logits, text);
  }

 private:
  Edit edit_;
  size_t first_, stop_;
};

void penalize(Row logits, TokenSpan tokens, float penalty) {
  std::vector<bool> is_done(logits.size());
  for (size_t token : tokens) {
    if (token >= logits.size() || is_done[token]) continue;
    logits[token] = logits[token] > 0 ? logits[token] / penalty : logits[token] * penalty;
    is_done[token] = true;
  }
}

class RepetitionPenalty final : public LogitRule {
 public:
  explicit RepetitionPenalty(float penalty) : penalty_(penalty) {}

  bool needs_host_after(size_t) const override { return false; }  // The sampler on the GPU has it too.
  void apply(Row logits, TokenSpan text) override { penalize(logits, text, penalty_); }

 private:
  float penalty_;
};

// As in transformers, a list of banned tokens may name some that the model lacks.
void ban(Row logits, TokenSpan tokens) {
  for (size_t token : tokens) {
    if (token < logits.size()) logits[token] = -INFINITY;
  }
}

float& logit_of(Row logits, Token token) {
  if (size_t(token) >= logits.size()) fail("Token ", token, " is out of range: the model has ", logits.size(), ".");
  return logits[token];
}

bool ends_with(TokenSpan text, TokenSpan ending) {
  return ending.size() <= text.size() && std::ranges::equal(text.last(ending.size()), ending);
}

// Bans each token that would end `text` with an n-gram of `within`.
void ban_ngrams(Row logits, TokenSpan text, TokenSpan within, size_t size) {
  for (size_t at = 0; at + size <= within.size(); ++at) {
    if (ends_with(text, within.subspan(at, size - 1))) ban(logits, within.subspan(at + size - 1, 1));
  }
}

Rule::Edit biasing(std::vector<std::pair<Tokens, float>> sequences) {
  return [sequences = std::move(sequences)](Row logits, TokenSpan text) {
    for (const auto& [tokens, bias] : sequences) {
      if (tokens.empty() || !ends_with(text, TokenSpan(tokens).first(tokens.size() - 1))) continue;
      logit_of(logits, tokens.back()) += bias;
    }
  };
}

Rule::Edit banning(Tokens tokens) {
  return [tokens = std::move(tokens)](Row logits, TokenSpan) { ban(logits, tokens); };
}

// Makes the stop tokens likelier with each token past `start`.
Rule::Edit decaying(Tokens stop_ids, size_t start, float factor) {
  return [=](Row logits, TokenSpan text) {
    for (size_t token : stop_ids) {
      if (token >= logits.size() || std::isinf(logits[token])) continue;
      logits[token] += std::abs(logits[token]) * (std::pow(factor, text.size() - start) - 1);
    }
  };
}

}  // namespace

std::unique_ptr<LogitRule> forcing(Token token, size_t length) {
  auto force = [token](Row logits, TokenSpan) {
    std::ranges::fill(logits, -INFINITY);
    logit_of(logits, token) = 0;
  };
  return std::make_unique<Rule>(force, length, length + 1);
}

LogitRules rules_for(const Rules& own, const RuleContext& context) {
  LogitRules rules;
  auto add = [&](auto... parts) { rules.push_back(std::make_unique<Rule>(parts...)); };
  const size_t start = context.prompt_length;
  if (!own.sequence_bias.empty()) add(biasing(own.sequence_bias));
  if (own.source_repetition_penalty != 1) {
    add([source = context.source, penalty = 1 / own.source_repetition_penalty](Row logits, TokenSpan) {
      penalize(logits, source, penalty);
    });
  }
  if (context.repetition_penalty != 1) rules.push_back(std::make_unique<RepetitionPenalty>(context.repetition_penalty));
  if (size_t size = own.no_repeat_ngram) {
    add([size](Row logits, TokenSpan text) { ban_ngrams(logits, text, text, size); });
  }
  if (size_t size = own.source_no_repeat_ngram) {
    add([size, source = context.source](Row logits, TokenSpan text) { ban_ngrams(logits, text, source, size); });
  }
  if (!own.bad_words.empty()) {
    std::vector<std::pair<Tokens, float>> banned;
    for (const Tokens& word : own.bad_words) banned.emplace_back(word, -INFINITY);
    add(biasing(banned));
  }
  add(banning(context.stop_ids), 0, std::max(own.min_length, start + own.min_new_tokens));
  if (own.forced_first) rules.push_back(forcing(*own.forced_first, 1));
  if (own.forced_last) rules.push_back(forcing(*own.forced_last, context.end - 1));
  if (own.length_decay) {
    auto [delay, factor] = *own.length_decay;
    add(decaying(context.stop_ids, start + delay, factor), start + delay + 1);
  }
  if (!own.suppressed.empty()) add(banning(own.suppressed));
  const size_t first_free = start + (start == 1 && own.forced_first);
  if (!own.suppressed_first.empty()) add(banning(own.suppressed_first), first_free, first_free + 1);
  return rules;
}

}  // namespace pomona::generation
