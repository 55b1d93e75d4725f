// The decode loop. It chooses each forward pass: one that verifies a draft, or a plain one, pipelined where it can be.
#pragma once

#include <chrono>

#include "generation/decoding/cost_model.h"
#include "generation/decoding/decoder.h"
#include "generation/decoding/drafters.h"
#include "generation/decoding/plan.h"

namespace pomona::generation {

class DecodeLoop final : public Search {
 public:
  // `logits` are those that follow the prompt. With no drafters there is no speculative decoding.
  DecodeLoop(Decoder& decoder, Plan plan, Logits logits, Drafters drafters, CostModel& costs);
  ~DecodeLoop() override { decoder_.drain(); }

  Sampled next() override;

 private:
  using Clock = std::chrono::steady_clock;

  // What the next forward pass verifies. With a length and no drafter, the model unrolls its own draft.
  struct Speculation {
    Drafter* drafter = nullptr;
    size_t length = 0;
  };

  Speculation best_speculation(const Drafter* has_drafted = nullptr);
  Speculation choose_speculation();
  void run_pass(Speculation speculation);
  Sampled sample_row();
  Sampled take_forced(Token token);
  Sampled take_pipelined();
  bool can_pipeline_after(size_t length) const;
  Draw draw_after(size_t length) const;
  void append(Token token, std::optional<Token> proposed);
  void record(const CostModel::Work& work, Clock::time_point since);
  void share_times();

  Decoder& decoder_;
  Plan plan_;
  Drafters drafters_;
  CostModel& costs_;
  Tokens text_;
  // The last pass's logits, its draft and where that came from, and the row that is due. None is, after a rejection.
  Logits logits_;
  Tokens draft_;
  Drafter* drafter_ = nullptr;
  std::optional<size_t> row_ = 0;
  bool has_unread_tokens_ = false;  // Forced ones, which make the next pass longer than the cost model's.
  AcceptanceRate likeliest_{0.9};   // How often the sampled token is the likeliest, as an unrolled draft assumes.
  std::vector<std::pair<CostModel::Work, int64_t>> unshared_times_;
};

}  // namespace pomona::generation
