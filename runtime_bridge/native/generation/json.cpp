#include "generation/json.h"

#include <charconv>
#include <cmath>

#include "core/error.h"
#include "core/values.h"
#include "generation/text/json_value.h"

namespace pomona::generation::json {
namespace {

constexpr int kDeepestNesting = 100;  // Copying and printing JSON recurse.
constexpr size_t kMostSchemaValues = 20'000;
constexpr size_t kLongestShown = 80;

Json parse(std::string_view text) try {
  using Event = Json::parse_event_t;
  std::string name = "The request";
  size_t values = 0;
  return Json::parse(text, [&](int depth, Event event, Json& value) {
    if (depth == 1 && event == Event::key) name = value, values = 0;
    if (depth > kDeepestNesting) fail(name, " nests more than ", kDeepestNesting, " levels deep.");
    values += event == Event::value || event == Event::object_start || event == Event::array_start;
    if (values > kMostSchemaValues && (name == "schema" || name == "tools")) {
      fail(name, " is too large: it has more than ", kMostSchemaValues, " JSON values.");
    }
    return true;
  });
} catch (const Json::exception& error) {
  fail("The request is not valid JSON: ", error.what());
}

// A host's tokenizer might give bytes that are not UTF-8.
std::string dump(const Json& json, bool is_ascii = false) {
  return json.dump(-1, ' ', is_ascii, Json::error_handler_t::replace);
}

[[noreturn]] void refuse(std::string_view name, std::string_view expected, const Json& value) {
  const std::string shown = dump(value, true);
  fail(name, " must be ", expected, ", not ", shown.substr(0, kLongestShown),
       shown.size() > kLongestShown ? "..." : ".");
}

// One beyond 64 bits, which the parser reads as a float, becomes the nearest that fits.
int64_t whole_number(std::string_view name, const Json& value) {
  if (value.is_number() && std::abs(value.get<double>()) >= 0x1p63)
    return value.get<double>() > 0 ? INT64_MAX : INT64_MIN;
  if (!value.is_number_integer()) refuse(name, "a whole number", value);
  return value;
}

double number(std::string_view name, const Json& value) {
  if (value == "inf" || value == "-inf" || value == "nan") return std::stod(value.get<std::string>());
  if (!value.is_number()) refuse(name, "a number", value);
  return value;
}

std::string text(std::string_view name, const Json& value) {
  if (!value.is_string()) refuse(name, "a text", value);
  return value;
}

bool flag(std::string_view name, const Json& value) {
  if (!value.is_boolean()) refuse(name, "True or False", value);
  return value;
}

uint64_t seed(std::string_view name, const Json& value) {
  if (!value.is_number_unsigned()) refuse(name, "a whole number from 0 to 2^64 - 1", value);
  return value;
}

std::vector<std::string> stop_strings(std::string_view name, const Json& value) {
  const Json list = value.is_array() ? value : Json::array({value});
  if (!std::all_of(list.begin(), list.end(), [](const Json& each) { return each.is_string(); })) {
    refuse(name, "a text that is not empty, or a list of those", value);
  }
  return list;
}

std::optional<int64_t> logprobs(std::string_view name, const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? std::optional<int64_t>(0) : std::nullopt;
  return whole_number(name, value);
}

std::map<Token, float> biases(std::string_view name, const Json& value) {
  if (!value.is_object()) refuse(name, "a dictionary from token ids to numbers", value);
  std::map<Token, float> all;
  for (const auto& [key, bias] : value.items()) {
    Token token;
    auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), token);
    if (error != std::errc() || end != key.data() + key.size()) refuse(message("A key of ", name), "a token id", key);
    all[token] = number(name, bias);
  }
  return all;
}

std::string schema(std::string_view name, const Json& value) {
  if (!value.is_object() && !value.is_boolean()) refuse(name, "a JSON Schema", value);
  return value.dump();
}

std::string tools(std::string_view name, const Json& value) {
  if (!value.is_array()) refuse(name, "a list of functions", value);
  return value.dump();
}

std::string template_variables(std::string_view name, const Json& value) {
  if (!value.is_object()) refuse(name, "a dictionary", value);
  for (const char* own : {"messages", "tools", "continue_final_message"}) {
    if (value.contains(own)) fail(name, " cannot set ", own, ", which is an argument of its own.");
  }
  return value.dump();
}

std::optional<std::string> continued_field(std::string_view name, const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  return flag(name, value) ? std::optional<std::string>("content") : std::nullopt;
}

// Reads an object's entries by name, and then refuses those that nothing asked for.
class Fields {
 public:
  explicit Fields(std::string_view text) : object_(parse(text)) {
    if (!object_.is_object()) refuse("The options", "an object", object_);
  }

  template <typename Target, typename Read>
  void read(const char* name, Target& target, Read read) {
    names_.push_back(name);
    if (object_.contains(name) && !object_[name].is_null()) target = read(name, object_[name]);
  }

  void refuse_others() const {
    for (const auto& [name, value] : object_.items()) {
      if (std::ranges::count(names_, name)) continue;
      fail("There is no option ", written(name), ". There are ", joined(names_, ", ", std::identity()), ".");
    }
  }

 private:
  Json object_;
  std::vector<std::string> names_;
};

Json json_of(const Segment& segment) {
  return {{"start", segment.start}, {"end", segment.end}, {"text", segment.text}, {"tokens", segment.tokens}};
}

Json rate(size_t tokens, double seconds) { return seconds > 0 ? Json(tokens / seconds) : Json(); }

}  // namespace

Prompt read_prompt(std::string_view text) {
  const Json prompt = parse(text);
  if (prompt.is_string()) return prompt.get<std::string>();
  if (prompt.is_array() && !prompt.empty() && prompt[0].is_object()) return Messages{prompt.dump()};
  auto refuse_form = [] { fail("The prompt must be text, a list of messages, or a flat list of token ids."); };
  if (!prompt.is_array()) refuse_form();
  Tokens tokens;
  for (const Json& each : prompt) {
    if (each.is_number() && std::abs(each.get<double>()) >= 0x1p63) fail("The token id ", each, " is out of range.");
    if (!each.is_number_integer()) refuse_form();
    tokens.push_back(each);
  }
  return tokens;
}

std::vector<std::string> read_texts(std::string_view json) {
  const Json list = parse(json);
  if (!list.is_array()) refuse("The texts", "a list", list);
  std::vector<std::string> texts;
  for (const Json& each : list) texts.push_back(text("Each of the texts", each));
  return texts;
}

Options read_options(std::string_view json) {
  Fields fields(json);
  Options options;
  fields.read("max_tokens", options.max_tokens, whole_number);
  fields.read("stop", options.stop, stop_strings);
  fields.read("temperature", options.temperature, number);
  fields.read("top_k", options.top_k, whole_number);
  fields.read("top_p", options.top_p, number);
  fields.read("min_p", options.min_p, number);
  fields.read("repetition_penalty", options.repetition_penalty, number);
  fields.read("logit_bias", options.logit_bias, biases);
  fields.read("seed", options.seed, seed);
  fields.read("num_beams", options.num_beams, whole_number);
  fields.read("logprobs", options.logprobs, logprobs);
  fields.read("speculate", options.speculate, flag);
  fields.read("num_draft_tokens", options.num_draft_tokens, whole_number);
  fields.read("schema", options.schema, schema);
  fields.read("regex", options.regex, text);
  fields.read("tools", options.chat.tools, tools);
  fields.read("tool_choice", options.tool_choice, text);
  fields.read("chat_template_kwargs", options.chat.template_variables, template_variables);
  fields.read("continue_final_message", options.chat.continued_field, continued_field);
  fields.read("allow_special_tokens", options.chat.allows_special_tokens, flag);
  fields.refuse_others();
  return options;
}

std::optional<std::string> read_language(std::string_view json) {
  Fields fields(json);
  std::optional<std::string> language;
  fields.read("language", language, text);
  fields.refuse_others();
  return language;
}

EmbeddingOptions read_embedding_options(std::string_view json) {
  Fields fields(json);
  EmbeddingOptions options;
  fields.read("prompt_name", options.prompt_name, text);
  fields.read("prompt", options.prompt, text);
  fields.refuse_others();
  return options;
}

std::string write(const Step& step) {
  return dump({{"token", step.token}, {"text", step.text}, {"reasoning", step.reasoning}});
}

std::string write(const Generation& generation) {
  Json tokens = Json::array(), own = Json::array(), top = Json::array();
  for (const Sampled& each : generation.tokens) {
    tokens.push_back(each.token), own.push_back(each.logprob), top.push_back(each.top_logprobs);
  }
  Json message = {{"role", "assistant"}, {"content", generation.content}};
  if (!generation.reasoning.empty()) message["reasoning_content"] = generation.reasoning;
  Json calls = Json::array();
  for (const ToolCall& call : generation.tool_calls) {
    const Json function = {{"name", call.name}, {"arguments", Json::parse(call.arguments)}};
    calls.emplace_back(function)["id"] = call.id;
    message["tool_calls"].push_back({{"id", call.id}, {"type", "function"}, {"function", function}});
  }
  const Json prefill = rate(generation.prompt_tokens - generation.reused_tokens, generation.prefill_seconds);
  return dump({{"text", generation.text},
               {"tokens", tokens},
               {"prompt_tokens", generation.prompt_tokens},
               {"reused_tokens", generation.reused_tokens},
               {"passes", generation.passes},
               {"stopped_by", generation.stopped_by ? Json(*generation.stopped_by) : Json()},
               {"prefill_tokens_per_second", prefill.is_null() ? Json(0.0) : prefill},
               {"decode_tokens_per_second", rate(tokens.size() - 1, generation.decode_seconds)},
               {"reasoning", generation.reasoning},
               {"logprobs", generation.has_logprobs ? own : Json()},
               {"top_logprobs", generation.has_logprobs ? top : Json()},
               {"json", generation.json ? Json(*generation.json) : Json()},
               {"tool_calls", calls},
               {"message", message}});
}

std::string write(const Segment& segment) { return dump(json_of(segment)); }

std::string write(const Transcription& transcription) {
  Json segments = Json::array();
  for (const Segment& each : transcription.segments) segments.push_back(json_of(each));
  return dump({{"text", transcription.text},
               {"language", transcription.language},
               {"seconds", transcription.seconds},
               {"segments", segments}});
}

std::string write(const Engine& engine) {
  return dump({{"has_chat_template", engine.has_chat_template()},
               {"takes_images", engine.task().vision.has_value()},
               {"sampling_rate", engine.speech() ? Json(engine.speech()->sampling_rate) : Json()}});
}

}  // namespace pomona::generation::json
