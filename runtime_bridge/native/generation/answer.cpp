#include "generation/answer.h"

#include <limits>
#include <random>

#include "generation/decoding/beam_search.h"
#include "generation/decoding/loop.h"

namespace pomona::generation {
namespace {

constexpr size_t kDefaultMaxTokens = 256;

// Whoever narrows the draw wants one, even of a model that is greedy by default.
bool asks_to_sample(const Options& options) { return options.top_k || options.top_p || options.min_p; }

Sampling sampling_for(const Options& options, const Decoding& decoding) {
  auto setting = [&](const char* name, std::optional<double> asked, double otherwise) {
    auto own = decoding.sampling.find(name);
    const double value = asked ? *asked : own == decoding.sampling.end() ? otherwise : own->second;
    return float(std::min<double>(value, std::numeric_limits<float>::max()));
  };
  return {setting("temperature", options.temperature, asks_to_sample(options) ? 1 : 0),
          int64_t(std::min(setting("top_k", options.top_k, 0), 1e9f)), setting("top_p", options.top_p, 1),
          setting("min_p", options.min_p, 0), setting("repetition_penalty", options.repetition_penalty, 1)};
}

// A model's own beam search gives way to any way of choosing tokens that the caller names.
Beams beams_for(const Options& options, const Decoding& decoding) {
  Beams beams = decoding.beams;
  if (options.temperature || asks_to_sample(options) || options.draft || options.is_constrained()) beams.count = 1;
  beams.count = options.num_beams.value_or(beams.count);
  return beams;
}

size_t max_tokens_for(const Options& options, const Decoding& decoding, size_t prompt_length) {
  if (options.max_tokens) return *options.max_tokens;
  if (decoding.max_new_tokens > 0u) return *decoding.max_new_tokens;
  return decoding.max_length > prompt_length ? *decoding.max_length - prompt_length : kDefaultMaxTokens;
}

uint64_t random_seed() {
  std::random_device source;
  return uint64_t(source()) << 32 | source();
}

Plan plan_for(const Decoding& decoding, Request request, const Options& options, size_t end) {
  const Sampling sampling = sampling_for(options, decoding);
  Rules own = decoding.rules;
  if (options.is_constrained()) own.forced_last.reset();  // The grammar decides where the answer may end.
  for (auto [token, bias] : options.logit_bias) own.sequence_bias.push_back({{token}, bias});
  const Tokens& source = request.source.empty() ? request.prompt : request.source;
  LogitRules rules =
      rules_for(own, {request.prompt.size(), end, source, decoding.stop_ids, sampling.repetition_penalty});
  std::ranges::move(request.rules, std::back_inserter(rules));
  return {.prompt = std::move(request.prompt),
          .end = end,
          .rules = std::move(rules),
          .sampling = sampling,
          .seed = options.seed ? *options.seed : random_seed(),
          .top_logprobs = options.logprobs,
          .num_draft_tokens = options.num_draft_tokens,
          .beams = beams_for(options, decoding)};
}

Drafters drafters_for(const Options& options, Decoder& decoder, TokenSpan prompt, size_t vocabulary) {
  Drafters drafters;
  if (!options.speculate || options.num_draft_tokens == 0) return drafters;
  const Engine* draft = options.draft;
  drafters.push_back(draft ? draft_model(draft->name(), draft->borrow_decoder(), vocabulary) : prompt_lookup(prompt));
  if (!draft && decoder.head_length()) drafters.push_back(draft_head(decoder));
  return drafters;
}

// All that decides which calls a rank makes.
std::string description(const Plan& plan, const Options& options) {
  return message(written(plan.prompt), plan.end, joined(options.stop, "\n", std::identity()), options.speculate,
                 bool(options.draft), options.num_draft_tokens.value_or(-1), bool(options.logprobs),
                 options.logit_bias.empty(), plan.beams.count, options.schema.value_or(""), options.regex.value_or(""),
                 options.tool_choice);
}

void validate_draft(const Engine& draft, const Engine& engine) {
  draft.decoding();
  if (engine.task().encoding || draft.task().encoding) fail("An encoder-decoder model neither takes nor makes drafts.");
  if (!Ranks(draft.model()).is_alone()) {
    fail(draft.name(), " has shards, so it cannot draft. Give each rank a whole copy of it.");
  }
  if (engine.has_tokenizer() && draft.has_tokenizer() &&
      engine.stored_tokenizer().vocabulary_hash != draft.stored_tokenizer().vocabulary_hash) {
    fail(draft.name(), " cannot draft for ", engine.name(), ", because their tokenizers differ.");
  }
}

}  // namespace

void validate(const Options& options, const Engine& engine) {
  options.validate();
  const Decoding& decoding = engine.decoding();
  if (!options.stop.empty() || !decoding.stop_strings.empty()) engine.tokenizer();
  if (options.draft) validate_draft(*options.draft, engine);
  if (options.num_beams > 1 && (options.temperature > 0 || asks_to_sample(options))) {
    fail("Beam search does not sample, so num_beams goes with neither a temperature, top_k, top_p nor min_p.");
  }
}

Answer::Answer(const Engine& engine, Decoder& decoder, Request request, const Options& options)
    : decoding_(decoder.decoding()), length_(request.prompt.size()) {
  if (length_ >= decoding_.context)
    fail(engine.name(), " has no room for an answer. Export it with a larger --max-context.");
  const size_t room = decoding_.context - length_, most = max_tokens_for(options, decoding_, length_);
  end_ = length_ + std::min(room, most);
  ends_at_max_tokens_ = most <= room;
  const bool forgets = decoding_.is_recurrent || (decoding_.ring && end_ > *decoding_.ring);
  const size_t keep = forgets ? request.reusable_prefix : 0;
  Drafters given = std::move(request.drafters);
  Plan plan = plan_for(decoding_, std::move(request), options, end_);
  if (!decoder.ranks().is_alone()) decoder.ranks().require_same(description(plan, options));
  Logits logits = decoder.read(plan.prompt, keep);
  if (plan.beams.count > 1) {
    search_ = beam_search(decoder, plan, std::move(logits));
  } else {
    Drafters drafters = drafters_for(options, decoder, plan.prompt, logits.columns);
    if (!drafters.empty()) std::ranges::move(given, std::back_inserter(drafters));
    search_ =
        std::make_unique<DecodeLoop>(decoder, std::move(plan), std::move(logits), std::move(drafters), engine.costs());
  }
}

Sampled Answer::next() {
  Sampled sampled = search_->next();
  const bool is_at_end = ++length_ == end_;
  if (contains(decoding_.stop_ids, sampled.token) && !(is_at_end && decoding_.rules.forced_last)) {
    stopped_by_ = "stop token";
  } else if (is_at_end) {
    stopped_by_ = ends_at_max_tokens_ ? "max tokens" : "end of context";
  }
  return sampled;
}

}  // namespace pomona::generation
