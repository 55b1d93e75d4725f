// An answer's tokens as text: up to a stop string, and with a chat model's reasoning and tool calls apart from the
// rest.
#pragma once

#include "generation/text/prompts.h"
#include "generation/text/scanner.h"
#include "generation/text/tool_calls.h"

namespace pomona::generation {

struct ResponseText {
  std::string text, reasoning;
};

class Response {
 public:
  // `continues` says that the text goes on from the prompt, and is no message or text of its own.
  Response(const Tokenizer& tokenizer, const StoredTokenizer& stored, const EncodedPrompt& prompt, bool continues,
           const Options& options, std::vector<std::string> stop_strings);

  // Each returns what is new. Neither may be called once a stop string has come.
  ResponseText add(Token token) { return read(detokenizer_.add(token), false); }
  // `is_whole` says that the model ended the answer itself. Only then has it tool calls or JSON.
  ResponseText finish(bool is_whole);

  bool has_met_stop_string() const { return has_met_stop_string_; }
  const ResponseText& all() const { return all_; }
  const std::vector<ToolCall>& tool_calls() const { return tool_calls_; }
  const std::optional<std::string>& json() const { return json_; }

  // The text for a conversation's history. It keeps the special tokens between its parts, which may tell them apart.
  std::string content() const;

 private:
  struct Marker {
    std::string text;
    Section section;
    const CallForm* form = nullptr;  // The one whose trigger it is.
  };

  ResponseText read(const Symbols& symbols, bool is_last);
  void meet(const Marker& marker, ResponseText& added);
  void append(const Symbol& symbol, ResponseText& added);
  void append_text(const Symbol& symbol, ResponseText& added);

  const ToolFormat& format_;
  const std::vector<Tool> tools_;
  const size_t earlier_calls_;
  const bool has_schema_, has_regex_;
  Detokenizer detokenizer_;
  Scanner stops_, sections_{{}};
  std::vector<Marker> markers_;
  Section section_;
  bool skips_space_;  // The white space around a marker belongs to the format.
  std::string held_space_;
  bool has_met_stop_string_ = false;
  ResponseText all_;
  Symbols content_;
  const CallForm* form_ = nullptr;  // That of the calls which have begun.
  std::string calls_text_;
  std::vector<ToolCall> tool_calls_;
  std::optional<std::string> json_;
};

}  // namespace pomona::generation
