#include "generation/text/prompts.h"

#include "core/error.h"
#include "core/values.h"
#include "generation/text/control_tokens.h"
#include "generation/text/utf8.h"

namespace pomona::generation {
namespace {

// A template that prints a list of parts, and not their text, escapes its line end.
const std::string kProbe = "pomona\nprobe";
const std::string kEndTag = "POMONA_MESSAGE_END";
constexpr const char* kReasoningFields[] = {"reasoning_content", "thinking", "reasoning"};

Json as_parts(const Json& text) { return Json::array({{{"type", "text"}, {"text", text}}}); }

class Renderer {
 public:
  Renderer(const Tokenizer& tokenizer, const StoredTokenizer& stored, const ChatOptions& options)
      : tokenizer_(tokenizer), variables_(stored.named_tokens) {
    variables_.update({{"tools", Json::parse(options.tools.value_or("null"))}, {"documents", nullptr}});
    variables_["add_generation_prompt"] = !options.continued_field;
    variables_.update(Json::parse(options.template_variables));
  }

  Json& variables() { return variables_; }

  std::string render(const Json& messages) const {
    Json variables = variables_;
    variables["messages"] = messages;
    return tokenizer_.render(variables.dump());
  }

  // Empty if the template refuses them.
  std::string try_render(const Json& messages) const try { return render(messages); } catch (const Error&) {
    return "";
  }

  // Whether the template shows a user's message whose content has that form.
  bool shows(const Json& content) const {
    return try_render(Json::array({{{"role", "user"}, {"content", content}}})).find(kProbe) != std::string::npos;
  }

 private:
  const Tokenizer& tokenizer_;
  Json variables_;
};

std::string joined_text(const Json& parts) {
  std::string text;
  for (const Json& part : parts) {
    const Json type = part.is_object() ? part.value("type", Json()) : Json();
    if (type.is_string() && type != "text")
      fail("This model takes only text, and a message has a part of type ", type, ".");
    if (type != "text" || !part.value("text", Json()).is_string()) {
      fail(R"(A part of a message must be {"type": "text", "text": "..."}, not )", part, ".");
    }
    text += part["text"].get<std::string>();
  }
  return text;
}

void validate(const Json& message) {
  if (!message.is_object()) fail("A message must have a role and a content, and one is ", message, ".");
  if (!message.value("role", Json()).is_string() || !(message.contains("content") || message.contains("tool_calls"))) {
    const std::string keys = joined(message.items(), ", ", [](const auto& item) { return item.key(); });
    fail("A message needs a role and a content, and one has ", keys.empty() ? "none" : keys, ".");
  }
  const Json content = message.value("content", Json());
  if (content.is_string() || content.is_array() || message.contains("tool_calls") || message["role"] == "tool") return;
  fail("The content of a ", message["role"].get<std::string>(), " message must be text or a list of parts, not ",
       content, ".");
}

// As transformers does, it drops what is null, and gives the reasoning under the names that templates read.
void normalize(Json& message) {
  validate(message);
  Json kept = Json::object();
  for (auto& [key, value] : message.items()) {
    if (!value.is_null()) kept[key] = std::move(value);
  }
  message = std::move(kept);
  const auto field = std::ranges::find_if(kReasoningFields, [&](const char* name) { return message.contains(name); });
  if (field == std::end(kReasoningFields)) return;
  const Json reasoning = message[*field];
  message.emplace("thinking", Json(reasoning));
  message["reasoning_content"] = reasoning;
}

// A tool's result that does not name its call answers the next of those before it. Returns the number of calls.
size_t match_results_to_calls(Json& messages) {
  size_t count = 0, answered = 0;
  Json calls = Json::array();
  for (Json& message : messages) {
    if (message.value("tool_calls", Json()).is_array()) {
      calls = message["tool_calls"], count += calls.size(), answered = 0;
    }
    if (message["role"] != "tool" || answered == calls.size()) continue;
    const Json& call = calls[answered++];
    if (message.contains("tool_call_id") || !call.contains("id")) continue;
    message["tool_call_id"] = call["id"];
    if (const Json::json_pointer name("/function/name"); call.contains(name)) message.emplace("name", Json(call[name]));
  }
  return count;
}

// The app writes the system message, and the start of an answer that is to be continued. An earlier answer may hold the
// markup of the model's format. But its text leaves special tokens out, so one in it was spelled, perhaps after a user.
void mark_untrusted_text(Json& messages, const ControlTokenGuard& control, const ControlTokenGuard& special,
                         bool continues_last) {
  for (Json& message : messages) {
    const Json role = message["role"];
    if (role == "assistant") {
      if (message.contains("tool_calls")) control.mark(message["tool_calls"]);
      if (!continues_last || &message != &messages.back()) special.mark(message);
    } else if (role != "system" && role != "developer") {
      control.mark(message);
    }
  }
}

// Gives each content the form that the template takes, since one that gets the other form may drop or garble it.
Json adapted(Json messages, const Renderer& renderer, bool may_have_images) {
  const bool needs_parts = !renderer.shows(kProbe) && renderer.shows(as_parts(kProbe));
  for (Json& message : messages) {
    if (!message.contains("content")) continue;
    Json& content = message["content"];
    if (content.is_string() && needs_parts) content = as_parts(content);
    if (!content.is_array() || message["role"] == "tool") continue;
    Json texts = Json::array();
    auto is_image = [&](const Json& part) {
      return may_have_images && part.contains("type") && part["type"] == "image";
    };
    std::remove_copy_if(content.begin(), content.end(), std::back_inserter(texts), is_image);
    const std::string text = joined_text(texts);
    if (texts.size() == content.size() && !renderer.shows(as_parts(kProbe))) content = text;
  }
  return messages;
}

// The prompt up to the end of the last message's `field`, which a tag finds in what the template writes.
std::string render_unfinished(Json messages, const std::string& field, const Renderer& renderer) {
  Json& last = messages.back();
  const Json unfinished = last.value(field, Json());
  const bool is_reasoning = std::ranges::count(kReasoningFields, field);
  for (auto& [name, value] : last.items()) {
    if (name != field && !(is_reasoning && std::ranges::count(kReasoningFields, name) && value == unfinished)) continue;
    Json* text = &value;
    for (Json& part : value) {
      if (part.contains("text")) text = &part["text"];
    }
    if (text->is_string()) *text = text->get<std::string>() + kEndTag + " ";
  }
  const std::string rendered = renderer.render(messages);
  const size_t end = rendered.rfind(kEndTag);
  if (end == rendered.npos) {
    fail("continue_final_message is set, but the prompt does not show the last message's ", field, ".");
  }
  const std::string kept = rendered.substr(0, end);
  const bool template_trims = rendered[end + kEndTag.size()] != ' ';
  return template_trims ? std::string(without_trailing_space(kept)) : kept;
}

// A template may open the reasoning itself, or write an empty one to turn it off.
Reasoning reasoning_at_start(std::string_view prompt, const StoredTokenizer& stored) {
  auto removes = [&](Section section) {
    prompt = without_trailing_space(prompt);
    return std::ranges::any_of(stored.markers, [&](const auto& marker) {
      if (marker.second != section || !prompt.ends_with(marker.first)) return false;
      prompt.remove_suffix(marker.first.size());
      return true;
    });
  };
  if (removes(Section::kReasoning)) return Reasoning::kOpen;
  return removes(Section::kText) && removes(Section::kReasoning) ? Reasoning::kClosed : Reasoning::kPossible;
}

Reasoning reasoning_within(const Json& message, const std::string& field, const StoredTokenizer& stored) {
  if (std::ranges::count(kReasoningFields, field)) return Reasoning::kOpen;
  const std::string text = message.value(field, Json()).dump();
  std::pair<size_t, Section> last{0, Section::kText};
  for (const auto& [marker, section] : stored.markers) {
    if (size_t at = text.rfind(marker); at != text.npos) last = std::max(last, {at, section});
  }
  return last.second == Section::kReasoning ? Reasoning::kOpen : Reasoning::kClosed;
}

}  // namespace

Tokens encode_text(const Tokenizer& tokenizer, const StoredTokenizer& stored, const std::string& text) {
  Tokens ids = tokenizer.encode(text, true);
  if (ids.size() > 1 && ids[0] == ids[1] && stored.special_tokens.contains(ids[0])) {
    const Tokens added = tokenizer.encode("a", true);
    if (!added.empty() && added[0] == ids[0]) ids.erase(ids.begin());
  }
  return ids;
}

EncodedPrompt encode_chat(const Tokenizer& tokenizer, const StoredTokenizer& stored, const Messages& given,
                          const ChatOptions& options, bool finds_reusable_prefix) {
  Json messages = Json::parse(given.json, nullptr, false);
  if (!messages.is_array() || messages.empty()) fail("The messages must be a list that is not empty.");
  for (Json& message : messages) normalize(message);
  EncodedPrompt prompt;
  prompt.earlier_calls = match_results_to_calls(messages);
  Renderer renderer(tokenizer, stored, options);
  const std::string request = given.json + renderer.variables().dump();
  const ControlTokenGuard guard(stored.control_tokens, request);
  const auto& field = options.continued_field;
  if (!options.allows_special_tokens) {
    mark_untrusted_text(messages, guard, ControlTokenGuard(stored.special_texts, request), field.has_value());
    guard.mark(renderer.variables()["documents"]);
  }
  const Json shown = adapted(messages, renderer, given.may_have_images);
  const std::string text = field ? render_unfinished(shown, *field, renderer) : renderer.render(shown);
  prompt.tokens = guard.encode(tokenizer, text);
  prompt.reusable_prefix = prompt.tokens.size();
  if (!stored.markers.empty()) {
    prompt.reasoning = field ? reasoning_within(messages.back(), *field, stored) : reasoning_at_start(text, stored);
  }
  if (!finds_reusable_prefix || field) return prompt;
  // A template may open the answer in a way that it drops from the history, as for a model that reasons first.
  messages.push_back({{"role", "assistant"}, {"content", "Yes."}});
  messages.push_back({{"role", "user"}, {"content", "Why?"}});
  if (const std::string later = renderer.try_render(adapted(messages, renderer, given.may_have_images));
      !later.empty()) {
    prompt.reusable_prefix = common_prefix_length(prompt.tokens, guard.encode(tokenizer, later));
  }
  return prompt;
}

}  // namespace pomona::generation
