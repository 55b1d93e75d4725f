// A loaded model with all that its file says about using it: the entry to generation, speech and embeddings.
#pragma once

#include <memory>

#include "generation/task.h"
#include "generation/text/tokenizer.h"

namespace pomona::generation {

class CostModel;
class Decoder;
class DecoderPool;
class Vocabulary;

// A handle, which any thread may use. Its copies share a KV cache, apart from the model's own state.
class Engine {
 public:
  // The model has to outlive it, and all that is made from it. `name` stands for the model in messages. With no
  // `tokenizer` it takes and gives only token ids. `assumed_context` makes a language model of a file that has neither
  // a task descriptor nor a signature.
  Engine(Model& model, std::string name, std::shared_ptr<const Tokenizer> tokenizer = nullptr,
         std::optional<size_t> assumed_context = std::nullopt);

  // An engine for the same model with a KV cache of its own, as each conversation needs.
  Engine fork() const;

  Model& model() const;
  const std::string& name() const;
  const Task& task() const;
  const Speech* speech() const;  // Null unless it is Whisper.
  CostModel& costs() const;

  // Each of these fails, and says what the file is instead, if it has no such part.
  const Decoding& decoding() const;
  const Tokenizer& tokenizer() const;
  const StoredTokenizer& stored_tokenizer() const;
  const Vocabulary& vocabulary() const;  // For constrained decoding. The first call reads it from the file.
  void require_chat_template() const;

  bool has_tokenizer() const;
  bool has_chat_template() const;

  // It holds what the last answer left, unless another answer is using that.
  std::shared_ptr<Decoder> borrow_decoder() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::shared_ptr<DecoderPool> decoders_;
};

}  // namespace pomona::generation
