// What a caller can ask of an answer. docs/language.md explains each option.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "generation/tokens.h"

namespace pomona::generation {

class Engine;
class Image;

// How messages become a prompt.
struct ChatOptions {
  std::optional<std::string> tools;            // A JSON list of functions.
  std::string template_variables = "{}";       // A JSON object.
  std::optional<std::string> continued_field;  // The field of the last message that the answer goes on with.
  bool allows_special_tokens = false;          // Whether a user's or a tool's text may spell them.
};

// An option that is not set has the model's own setting.
struct Options {
  std::optional<int64_t> max_tokens;
  std::vector<std::string> stop;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<int64_t> top_k, num_beams;
  std::optional<uint64_t> seed;
  std::map<Token, float> logit_bias;
  std::optional<int64_t> logprobs;  // Set to get each token's, along with those of so many likeliest tokens.
  bool speculate = true;
  std::optional<int64_t> num_draft_tokens;
  const Engine* draft = nullptr;  // A smaller model with the same tokenizer. A stream keeps its own handle to it.
  std::vector<std::shared_ptr<const Image>> images;  // All that the prompt has a place for, in order.
  std::optional<std::string> schema, regex;          // The schema is JSON.
  std::string tool_choice = "auto";
  ChatOptions chat;

  // Whether a grammar decides which tokens the answer may have.
  bool is_constrained() const { return schema || regex || chat.tools.value_or("[]") != "[]"; }

  // Fails on a value that is out of range.
  void validate() const;
};

}  // namespace pomona::generation
