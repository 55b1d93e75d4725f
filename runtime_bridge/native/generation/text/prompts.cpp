#include "generation/text/prompts.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/values.h"

namespace pomona::generation {
namespace {

using Json = nlohmann::ordered_json;

// A template that prints a list of parts, and not their text, escapes its line end.
const std::string kProbe = "pomona\nprobe";

Json as_parts(const Json& text) { return Json::array({{{"type", "text"}, {"text", text}}}); }

class Renderer {
 public:
  Renderer(const Tokenizer& tokenizer, const StoredTokenizer& stored) : tokenizer_(tokenizer), stored_(stored) {}

  std::string render(const Json& messages) const {
    Json variables(stored_.named_tokens);
    variables.update({{"messages", messages}, {"tools", nullptr}, {"documents", nullptr}});
    variables["add_generation_prompt"] = true;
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
  const StoredTokenizer& stored_;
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

// Gives each content the form that the template takes, since one that gets the other form may drop or garble it.
Json adapted(Json messages, const Renderer& renderer, bool may_have_images) {
  const bool needs_parts = !renderer.shows(kProbe) && renderer.shows(as_parts(kProbe));
  for (Json& message : messages) {
    validate(message);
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
                          bool finds_reusable_prefix) {
  const Renderer renderer(tokenizer, stored);
  Json messages = Json::parse(given.json, nullptr, false);
  if (!messages.is_array() || messages.empty()) fail("The messages must be a list that is not empty.");
  const Tokens tokens = tokenizer.encode(renderer.render(adapted(messages, renderer, given.may_have_images)), false);
  if (!finds_reusable_prefix) return {tokens, tokens.size()};
  // A template may open the answer in a way that it drops from the history, as for a model that reasons first.
  messages.push_back({{"role", "assistant"}, {"content", "Yes."}});
  messages.push_back({{"role", "user"}, {"content", "Why?"}});
  const std::string later = renderer.try_render(adapted(messages, renderer, given.may_have_images));
  return {tokens, later.empty() ? tokens.size() : common_prefix_length(tokens, tokenizer.encode(later, false))};
}

}  // namespace pomona::generation
