#include "generation/decoding/drafters.h"

#include "generation/decoding/decoder.h"

namespace pomona::generation {
namespace {

// How often a text goes on as it did before, once its last 1, 2, 3... tokens have occurred before.
constexpr double kLookupPriors[] = {0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.9};
constexpr size_t kLongestMatch = 16;

// It learns from every token, whether it drafts or not.
class PromptLookup final : public Drafter {
 public:
  explicit PromptLookup(TokenSpan prompt) : rates_(std::begin(kLookupPriors), std::end(kLookupPriors)) { find(prompt); }

  std::string name() const override { return "prompt lookup"; }

  std::vector<double> acceptance(TokenSpan, size_t count) override {
    std::vector<double> rates;
    while (matched_ && rates.size() < count) rates.push_back(rate(matched_ + rates.size()).value());
    return rates;
  }

  Tokens draft(TokenSpan text, size_t count) override {
    Tokens draft;  // If it reaches the end of the text, the text is in a loop.
    while (draft.size() < count) draft.push_back(text[source_ + draft.size() % (text.size() - source_)]);
    return draft;
  }

  void observe(TokenSpan text, std::optional<Token>) override {
    if (matched_) rate(matched_).observe(text[source_] == text.back());
    find(text);
  }

 private:
  AcceptanceRate& rate(size_t matched) { return rates_[std::min(matched, rates_.size()) - 1]; }

  // The longest ending that occurs earlier too, and the place after its last occurrence.
  void find(TokenSpan text) {
    matched_ = 0;
    for (size_t stop = text.size() - 1; stop > matched_ && matched_ < kLongestMatch; --stop) {
      size_t length = 0;
      while (length < std::min(stop, kLongestMatch) && text[stop - 1 - length] == text[text.size() - 1 - length]) {
        ++length;
      }
      if (length > matched_) matched_ = length, source_ = stop;
    }
  }

  std::vector<AcceptanceRate> rates_;  // By the length of the ending.
  size_t matched_ = 0, source_ = 0;
};

// How often a head's token is accepted, before it has been drafted. Then the head's own probability tells more.
constexpr double kHeadPrior = 0.6;
constexpr size_t kProbabilityBins = 8;

// It learns from all of a draft, also from the tokens that were not worth verifying.
class DraftHead final : public Drafter {
 public:
  explicit DraftHead(Decoder& decoder) : decoder_(decoder) {
    for (size_t bin = 0; bin < kProbabilityBins; ++bin) by_probability_.emplace_back((bin + 0.5) / kProbabilityBins);
  }

  std::string name() const override { return "draft head"; }
  size_t block_length() const override { return decoder_.head_length(); }

  std::vector<double> acceptance(TokenSpan text, size_t count) override {
    std::vector<double> rates(decoder_.can_run_head(text) ? std::min(count, block_length()) : 0, overall_.value());
    for (size_t i = 0; start_ == text.size() && i < rates.size(); ++i) rates[i] = rate_of(i).value();
    return rates;
  }

  Tokens draft(TokenSpan text, size_t count) override {
    if (start_ != text.size()) std::tie(tokens_, probabilities_) = decoder_.run_head(text);
    start_ = text.size();
    return {tokens_.begin(), tokens_.begin() + count};
  }

  void observe(TokenSpan text, std::optional<Token>) override {
    const size_t index = text.size() - 1 - start_;
    if (index >= tokens_.size()) return overall_.observe(std::nullopt);
    const bool is_accepted = tokens_[index] == text.back();
    overall_.observe(is_accepted);
    rate_of(index).observe(is_accepted);
    if (!is_accepted) tokens_.clear();
  }

 private:
  AcceptanceRate& rate_of(size_t index) {
    const float probability = probabilities_[index] > 0 ? std::min(probabilities_[index], 1.f) : 0;  // Or NaN.
    return by_probability_[std::min(size_t(probability * kProbabilityBins), kProbabilityBins - 1)];
  }

  Decoder& decoder_;
  AcceptanceRate overall_{kHeadPrior};
  std::vector<AcceptanceRate> by_probability_;
  // The last draft, and the length of the text that it follows.
  Tokens tokens_;
  std::vector<float> probabilities_;
  size_t start_ = 0;
};

class DraftModel final : public Drafter {
 public:
  DraftModel(std::string name, std::shared_ptr<Decoder> decoder, size_t vocabulary)
      : name_(std::move(name)), decoder_(std::move(decoder)), vocabulary_(vocabulary) {}

  std::string name() const override { return name_; }

  std::vector<double> acceptance(TokenSpan text, size_t count) override {
    const size_t context = decoder_->decoding().context;
    return std::vector(std::min(count, context - std::min(context, text.size())), rate_.value());
  }

  Tokens draft(TokenSpan text, size_t count) override {
    Tokens longer(text.begin(), text.end());
    while (longer.size() < text.size() + count) {
      Logits logits = decoder_->read(longer);
      require_finite(logits.row(0));
      longer.push_back(argmax(logits.row(0).first(std::min(vocabulary_, logits.columns))));
    }
    return {longer.begin() + text.size(), longer.end()};
  }

  void observe(TokenSpan text, std::optional<Token> proposed) override {
    rate_.observe(proposed ? std::optional(*proposed == text.back()) : std::nullopt);
  }

 private:
  std::string name_;
  std::shared_ptr<Decoder> decoder_;
  size_t vocabulary_;
  AcceptanceRate rate_{0.7};
};

}  // namespace

std::unique_ptr<Drafter> prompt_lookup(TokenSpan prompt) { return std::make_unique<PromptLookup>(prompt); }

std::unique_ptr<Drafter> draft_head(Decoder& decoder) { return std::make_unique<DraftHead>(decoder); }

std::unique_ptr<Drafter> draft_model(std::string name, std::shared_ptr<Decoder> decoder, size_t vocabulary) {
  return std::make_unique<DraftModel>(std::move(name), std::move(decoder), vocabulary);
}

}  // namespace pomona::generation
