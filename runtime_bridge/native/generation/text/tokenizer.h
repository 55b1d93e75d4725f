// The host's tokenizer and Jinja libraries, and what a file stores for them. compile_specs/tokenizer.py writes that.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "generation/constraints/library.h"
#include "generation/text/tool_format.h"
#include "generation/tokens.h"

namespace pomona {
class Model;
}

namespace pomona::generation {

// Several threads may call it at once. Texts are UTF-8.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  virtual Tokens encode(const std::string& text, bool adds_special_tokens) const = 0;
  // It keeps special tokens, leaves spaces as they are, and writes U+FFFD for bytes that are not a whole character.
  virtual std::string decode(TokenSpan tokens) const = 0;
  // Renders the chat template with the variables of a JSON object.
  virtual std::string render(const std::string& variables) const = 0;
  // `vocabulary` has the bytes of each token, and a grammar never allows one that has none.
  virtual std::unique_ptr<GrammarCompiler> grammar_compiler(const std::vector<std::string>& vocabulary,
                                                            TokenSpan stop_ids) const = 0;
};

// For the middle of a text, where SentencePiece must not add the space with which it starts one.
Tokens encode_continuation(const Tokenizer& tokenizer, const std::string& text);

// The parts of a chat model's response.
enum class Section { kText, kReasoning, kToolCalls };

using TokenTexts = std::set<std::string, std::less<>>;

struct StoredTokenizer {
  bool has_chat_template = false, tidies_spaces = false;
  Tokens stop_ids;
  std::map<std::string, std::string> named_tokens;  // Such as "bos_token", for the chat template.
  std::map<Token, std::string> special_tokens;      // Those that an answer's text leaves out.
  TokenTexts special_texts;                         // Their texts.
  TokenTexts control_tokens;                        // Those, and the added tokens of the template's markup.
  ToolFormat tool_format;
  std::vector<std::pair<std::string, Section>> markers;  // The texts with which a response starts a section.
  std::vector<std::pair<std::string, Tokens>> samples;   // Texts with the ids that Python's tokenizer gave them.
  size_t vocabulary_hash = 0;                            // Equal for tokenizers whose ids mean the same.

  // Each is empty for a file with no tokenizer.
  static std::optional<std::string> json_of(Model& model);
  static std::optional<StoredTokenizer> of(Model& model);

  // Fails if `tokenizer` encodes a sample in another way.
  void check(const Tokenizer& tokenizer) const;

  Tokens without_special(TokenSpan tokens) const;
};

}  // namespace pomona::generation
