#include "generation/decoding/beam_search.h"

#include <bit>
#include <cmath>
#include <list>

namespace pomona::generation {
namespace {

struct Beam {
  Tokens text;
  std::vector<Sampled> answer;
  float score;  // The sum of its log-probabilities. Once it has ended, that over its penalized length.
  size_t parent;
};

struct Candidate {
  size_t parent;
  Token token;
  float score;
};

// Gives the tokens of the best beam.
class Replay final : public Search {
 public:
  explicit Replay(std::vector<Sampled> answer) : answer_(std::move(answer)) {}
  Sampled next() override { return answer_.at(given_++); }

 private:
  std::vector<Sampled> answer_;
  size_t given_ = 0;
};

class BeamSearch {
 public:
  BeamSearch(Decoder& decoder, const Plan& plan) : first_(decoder), plan_(plan), width_(plan.beams.count) {
    decoders_.push_back(&decoder);
    while (decoders_.size() < width_) decoders_.push_back(&copies_.emplace_back(decoder));
  }

  ~BeamSearch() {
    for (const Decoder& copy : copies_) first_.passes += copy.passes;
  }

  std::vector<Sampled> run(Logits logits) {
    running_ = {{plan_.prompt, {}, 0, 0}};
    std::vector<Logits> rows{std::move(logits)};
    while (extend(rows), can_improve()) {
      check_interruption();
      rows = read();
    }
    if (finished_.empty()) fail("The logit rules leave no beam that can go on.");
    return finished_[0].answer;
  }

 private:
  // There are enough of them that `width_` beams go on, even if each beam's likeliest tokens are stop tokens.
  std::vector<Candidate> candidates(std::vector<Logits>& rows) const {
    const size_t count = std::max<size_t>(2, 1 + first_.decoding().stop_ids.size()) * width_;
    std::vector<Candidate> all;
    for (size_t beam = 0; beam < running_.size(); ++beam) {
      std::span<float> row = rows[beam].row(0);
      require_finite(row);
      const float total = log_sum_exp(row);
      for (float& logit : row) logit -= total;
      for (const auto& rule : plan_.rules) rule->apply(row, running_[beam].text);
      for (auto [token, logprob] : largest(row, count)) all.push_back({beam, token, running_[beam].score + logprob});
    }
    std::ranges::stable_sort(all, std::greater(), &Candidate::score);
    all.resize(std::min(all.size(), count));
    return of_rank_0(std::move(all));
  }

  std::vector<Candidate> of_rank_0(std::vector<Candidate> all) const {
    std::vector<int64_t> flat;
    for (auto [parent, token, score] : all)
      flat.insert(flat.end(), {int64_t(parent), token, std::bit_cast<int>(score)});
    flat = first_.ranks().agree_on(std::move(flat));
    for (size_t i = 0; i < all.size(); ++i) {
      all[i] = {size_t(flat[3 * i]), flat[3 * i + 1], std::bit_cast<float>(int(flat[3 * i + 2]))};
    }
    return all;
  }

  void extend(std::vector<Logits>& rows) {
    std::vector<Beam> longer;
    size_t place = 0;
    for (auto [parent, token, score] : candidates(rows)) {
      Beam beam{running_[parent].text, running_[parent].answer, score, parent};
      beam.text.push_back(token);
      const bool has_ended = contains(first_.decoding().stop_ids, token) || beam.text.size() == plan_.end;
      const bool is_kept = has_ended ? place < width_ : longer.size() < width_;
      ++place;
      if (!is_kept) continue;
      beam.answer.push_back(with_logprobs(token, rows[parent].row(0), plan_.top_logprobs));
      if (has_ended) beam.score = penalized(score, beam.answer.size());
      (has_ended ? finished_ : longer).push_back(std::move(beam));
    }
    running_ = std::move(longer);
    std::ranges::stable_sort(finished_, std::greater(), &Beam::score);
    finished_.resize(std::min(finished_.size(), width_));
  }

  float penalized(float score, size_t length) const { return score / std::pow(length, plan_.beams.length_penalty); }

  bool can_improve() const {
    if (running_.empty()) return false;
    if (finished_.size() < width_) return true;
    if (plan_.beams.early_stopping == "always") return false;
    const bool may_gain_by_length = plan_.beams.early_stopping == "never" && plan_.beams.length_penalty > 0;
    const size_t length = may_gain_by_length ? plan_.end - plan_.prompt.size() : running_[0].answer.size();
    return penalized(running_[0].score, length) > finished_.back().score;
  }

  // A beam's first child keeps its decoder. Any other takes that of a dropped beam, which rolls back to where the two
  // texts part. That is cheaper than a copy of the KV cache.
  std::vector<Logits> read() {
    std::vector<Decoder*> assigned(width_);
    for (size_t i = 0; i < running_.size(); ++i) std::swap(assigned[i], decoders_[running_[i].parent]);
    std::erase(decoders_, nullptr);
    for (Decoder*& each : assigned) {
      if (!each) each = decoders_.back(), decoders_.pop_back();
    }
    decoders_ = std::move(assigned);
    std::vector<Logits> rows;
    for (size_t i = 0; i < running_.size(); ++i) rows.push_back(decoders_[i]->read(running_[i].text));
    return rows;
  }

  Decoder& first_;
  const Plan& plan_;
  size_t width_;
  std::list<Decoder> copies_;
  std::vector<Decoder*> decoders_;  // By beam.
  std::vector<Beam> running_, finished_;
};

}  // namespace

std::unique_ptr<Search> beam_search(Decoder& decoder, const Plan& plan, Logits logits) {
  return std::make_unique<Replay>(BeamSearch(decoder, plan).run(std::move(logits)));
}

}  // namespace pomona::generation
