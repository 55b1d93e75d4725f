#include "generation/embeddings.h"

#include <bit>
#include <numeric>

#include "generation/calls.h"

namespace pomona::generation {
namespace {

constexpr size_t kShortestCoreAILength = 16;
// A text joins a batch of longer ones only while padding stays a small part of the batch's work.
constexpr size_t kFreePadding = 8, kPaddingDivisor = 4;

// The sizes that one axis of `input_ids` may have.
class Axis {
 public:
  Axis(const Model& model, size_t axis) : is_on_core_ai_(!model.session().coreai.placements.empty()) {
    const Signature& signature = *model.signature("forward");
    auto is_this = [&](const Symbol& each) { return each.input == 0 && each.axis == axis; };
    const auto symbol = std::ranges::find_if(signature.symbols, is_this);
    if (symbol == signature.symbols.end()) {
      listed_ = {signature.inputs.at(0).shape.at(axis).size({})};
    } else if (const auto& listed = model.session().coreai.listed_sizes; listed.contains(symbol->name)) {
      listed_.insert(listed.at(symbol->name).begin(), listed.at(symbol->name).end());
    }
    least_ = listed_.empty() ? symbol->min : *listed_.begin();
    most = listed_.empty() ? symbol->max : *listed_.rbegin();
  }

  size_t most;

  // The size to pad to. Core AI specializes for each new shape, so it gets only powers of two from `shortest` on.
  size_t padded(size_t size, size_t shortest) const {
    if (!listed_.empty()) return *listed_.lower_bound(size);
    return std::clamp(is_on_core_ai_ ? std::bit_ceil(std::max(size, shortest)) : size, least_, most);
  }

 private:
  bool is_on_core_ai_;
  size_t least_;
  std::set<int64_t> listed_;
};

std::string prompt_for(const Engine& engine, const EmbeddingOptions& options) {
  const Preprocessing& own = engine.task().preprocessing;
  if (options.prompt && options.prompt_name) fail("Give either a prompt or a prompt_name, and not both.");
  if (options.prompt) return *options.prompt;
  const auto& name = options.prompt_name ? options.prompt_name : own.default_prompt_name;
  if (name && own.prompts.contains(*name)) return own.prompts.at(*name);
  // sentence-transformers gives every model these two, which are empty unless it sets them.
  if (!options.prompt_name || name == "query" || name == "document") return "";
  const std::string names = joined(own.prompts, ", ", [](const auto& each) { return each.first; });
  fail(engine.name(), " has no prompt ", written(*name), ". It has ", names.empty() ? "none" : names, ".");
}

// The special tokens around a text stay, as when the tokenizer truncates it.
Tokens truncated(const Engine& engine, const std::string& text, size_t most) {
  Tokens ids = engine.tokenizer().encode(text, true);
  if (ids.size() <= most) return ids;
  const Tokens word = engine.tokenizer().encode("a", false), framed = engine.tokenizer().encode("a", true);
  const size_t before = std::ranges::search(framed, word).begin() - framed.begin();
  const size_t after = framed.size() - std::min(framed.size(), before + word.size());
  if (most <= before + after) fail(engine.name(), " takes too few tokens for any text.");
  const auto cut = ids.begin() + (engine.task().preprocessing.truncation_side == "left" ? before : most - after);
  ids.erase(cut, cut + (ids.size() - most));
  return ids;
}

// Spare rows repeat the last text, since a row of padding alone has no mean.
Matrix embed_batch(const Engine& engine, const std::vector<const Tokens*>& texts, size_t rows, size_t length) {
  const Preprocessing& own = engine.task().preprocessing;
  Tokens ids(rows * length, own.pad_token_id.value_or(0)), mask(ids.size());
  for (size_t row = 0; row < rows; ++row) {
    const Tokens& text = *texts[std::min(row, texts.size() - 1)];
    const size_t at = row * length + (own.padding_side == "left" ? length - text.size() : 0);
    std::ranges::copy(text, ids.begin() + at);
    std::fill_n(mask.begin() + at, text.size(), 1);
  }
  std::vector<Value> inputs;
  for (const Slot& slot : engine.model().signature("forward")->inputs) {
    const Tokens values = slot.name == "input_ids" ? ids : slot.name == "attention_mask" ? mask : Tokens(ids.size());
    inputs.push_back(tensor_of(values, {int64_t(rows), int64_t(length)}));
  }
  return call_for_rows(engine.model(), "forward", std::move(inputs));
}

void require_embedder(const Engine& engine) {
  const std::string& task = engine.task().name;
  if (task != kEmbeddingTask) {
    fail(engine.name(), " is not a sentence-transformers model", task.empty() ? "" : ": it is for " + task, ".");
  }
  if (!engine.model().signature("forward")) fail(engine.name(), " was lowered for neither MLX nor Core AI.");
}

}  // namespace

Embeddings embed(const Engine& engine, const std::vector<std::string>& texts, const EmbeddingOptions& options) {
  require_embedder(engine);
  const Axis batch(engine.model(), 0), length(engine.model(), 1);
  const std::string prompt = prompt_for(engine, options);
  const size_t most = std::min(length.most, engine.task().preprocessing.max_seq_length.value_or(length.most));
  std::vector<Tokens> encoded;
  for (const std::string& text : texts) {
    if (encoded.emplace_back(truncated(engine, prompt + text, most)).empty()) {
      fail("Text ", encoded.size() - 1, " has no tokens, so it has no embedding.");
    }
  }
  std::vector<size_t> order(texts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return encoded[index].size(); });

  const size_t width = output_size(engine.model(), "forward", 0, 1);
  Embeddings all{width, std::vector<float>(texts.size() * width)};
  for (size_t first = 0; first < order.size();) {
    check_interruption();
    const size_t padded = length.padded(encoded[order[first]].size(), kShortestCoreAILength);
    std::vector<const Tokens*> members;
    for (size_t at = first; at < order.size() && members.size() < batch.most; ++at) {
      const size_t own = length.padded(encoded[order[at]].size(), kShortestCoreAILength);
      if (padded - own > kFreePadding + padded / kPaddingDivisor) break;
      members.push_back(&encoded[order[at]]);
    }
    Matrix rows = embed_batch(engine, members, batch.padded(members.size(), 1), padded);
    for (size_t row = 0; row < members.size(); ++row)
      std::ranges::copy(rows.row(row), &all.values[order[first++] * width]);
  }
  return all;
}

}  // namespace pomona::generation
