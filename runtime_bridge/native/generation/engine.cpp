#include "generation/engine.h"

#include "generation/constraints/vocabulary.h"
#include "generation/decoding/cost_model.h"
#include "generation/decoding/decoder.h"

namespace pomona::generation {

struct Engine::Shared {
  Model& model;
  std::string name;
  Task task;
  std::optional<StoredTokenizer> stored;
  std::shared_ptr<const Tokenizer> tokenizer;
  CostModel costs = {};
  std::mutex vocabulary_mutex = {};
  std::optional<Vocabulary> vocabulary = {};
};

Engine::Engine(Model& model, std::string name, std::shared_ptr<const Tokenizer> tokenizer,
               std::optional<size_t> assumed_context)
    : shared_(new Shared{model, std::move(name), Task::of(model), StoredTokenizer::of(model), std::move(tokenizer)}),
      decoders_(std::make_shared<DecoderPool>()) {
  Task& task = shared_->task;
  const bool has_descriptor = !task.name.empty();
  if (!has_descriptor && assumed_context) {
    task.decoding.emplace();
    task.decoding->context = task.decoding->chunk = *assumed_context;
  }
  if (!has_descriptor && task.decoding && shared_->stored) task.decoding->stop_ids = shared_->stored->stop_ids;
  if (has_tokenizer()) shared_->stored->check(*shared_->tokenizer);
}

Engine Engine::fork() const {
  Engine other = *this;
  other.decoders_ = std::make_shared<DecoderPool>();
  return other;
}

Model& Engine::model() const { return shared_->model; }
const std::string& Engine::name() const { return shared_->name; }
const Task& Engine::task() const { return shared_->task; }
CostModel& Engine::costs() const { return shared_->costs; }

const Speech* Engine::speech() const {
  return task().encoding && task().encoding->speech ? &*task().encoding->speech : nullptr;
}

const Decoding& Engine::decoding() const {
  if (task().decoding) return *task().decoding;
  fail(name(), " is not a language model: ",
       task().name.empty() ? "its forward takes other inputs" : "it is for " + task().name, ".");
}

const StoredTokenizer& Engine::stored_tokenizer() const {
  if (shared_->stored) return *shared_->stored;
  fail(name(), " has no tokenizer. Export it from a Hugging Face model that has one, or give token ids.");
}

const Tokenizer& Engine::tokenizer() const {
  stored_tokenizer();
  if (!shared_->tokenizer)
    fail(name(), " was loaded without a tokenizer library. Pass a tokenizer, or give token ids.");
  return *shared_->tokenizer;
}

const Vocabulary& Engine::vocabulary() const {
  std::lock_guard lock(shared_->vocabulary_mutex);
  return shared_->vocabulary ? *shared_->vocabulary : shared_->vocabulary.emplace(*this);
}

void Engine::require_chat_template() const {
  if (!stored_tokenizer().has_chat_template) fail(name(), " has no chat template, so it can only continue a text.");
}

bool Engine::has_tokenizer() const { return shared_->stored && shared_->tokenizer; }
bool Engine::has_chat_template() const { return shared_->stored && shared_->stored->has_chat_template; }

std::shared_ptr<Decoder> Engine::borrow_decoder() const { return decoders_->borrow(model(), decoding()); }

}  // namespace pomona::generation
