#include "generation/text/tokenizer.h"

#include <cctype>
#include <nlohmann/json.hpp>

#include "generation/calls.h"

// From zlib, which every Apple system and Linux has, though not always its header.
extern "C" int uncompress(unsigned char* target, unsigned long* room, const unsigned char* source, unsigned long size);

namespace pomona::generation {
namespace {

using Json = nlohmann::json;

const std::string kMethod = "tokenizer";
constexpr size_t kLargestTokenizer = size_t(1) << 30;
constexpr int kZlibOk = 0, kZlibOutOfRoom = -5;

// Most of tokenizer.json is the model's vocabulary and merges. They are hashed or skipped as they come, and not kept.
void read_definition(const std::string& definition, const std::string& chat_template, StoredTokenizer& stored) {
  std::string part, field;
  auto keeps = [&](int depth, Json::parse_event_t event, Json& value) {
    const bool is_key = event == Json::parse_event_t::key;
    if (is_key && depth <= 2) (depth == 1 ? part : field) = value.get<std::string>();
    if (part != "model" || depth <= 2) return true;
    if (field == "vocab" && value.is_string()) {  // They come in the order of their ids.
      stored.vocabulary_hash = stored.vocabulary_hash * 31 + std::hash<std::string>()(value.get_ref<std::string&>());
    }
    return event == Json::parse_event_t::array_start && field == "vocab";
  };
  const Json kept = Json::parse(definition, keeps);
  for (const Json& added : kept.at("added_tokens")) {
    const std::string text = added.at("content");
    if (added.at("special")) stored.special_texts.insert(stored.special_tokens[added.at("id")] = text);
    const bool is_markup = std::ispunct(uint8_t(text[0])) && chat_template.find(text) != text.npos;
    if (added.at("special") || is_markup) stored.control_tokens.insert(text);
  }
}

ToolFormat read_tool_format(const Json& json) {
  ToolFormat format;
  for (const Json& form : json.at("forms")) {
    format.forms.push_back(
        {form.at("trigger"), form.at("opening"), form.at("middle"), form.at("separator"), form.at("closing")});
  }
  const Json& syntax = json.at("syntax");
  format.syntax = {syntax.at("comma"),     syntax.at("colon"),       syntax.at("quote"),     syntax.at("before_key"),
                   syntax.at("after_key"), syntax.at("after_value"), syntax.at("sorts_keys")};
  return format;
}

}  // namespace

Tokens encode_continuation(const Tokenizer& tokenizer, const std::string& text) {
  const Tokens lead = tokenizer.encode("\n", false), both = tokenizer.encode("\n" + text, false);
  if (common_prefix_length(lead, both) < lead.size()) return tokenizer.encode(text, false);
  return {both.begin() + lead.size(), both.end()};
}

std::optional<std::string> StoredTokenizer::json_of(Model& model) {
  if (!has_method(model, kMethod)) return std::nullopt;
  const std::vector<uint8_t> packed = constant_bytes(model, kMethod);
  for (size_t room = 6 * packed.size() + 1; room < kLargestTokenizer; room *= 2) {
    std::string json(room, 0);
    unsigned long size = room;
    const int status = uncompress(reinterpret_cast<uint8_t*>(json.data()), &size, packed.data(), packed.size());
    json.resize(size);
    if (status == kZlibOk) return json;
    if (status != kZlibOutOfRoom) break;
  }
  fail("The tokenizer in the file is damaged.");
}

std::optional<StoredTokenizer> StoredTokenizer::of(Model& model) {
  const auto text = json_of(model);
  if (!text) return std::nullopt;
  try {
    const Json json = Json::parse(*text);
    StoredTokenizer stored;
    stored.has_chat_template = json.at("chat_template").is_string();
    stored.tidies_spaces = json.value("tidies_spaces", false);
    json.at("stop_ids").get_to(stored.stop_ids);
    json.at("special_tokens").get_to(stored.named_tokens);
    stored.samples = json.value("samples", stored.samples);
    for (const auto& [marker, section] : json.value("markers", std::map<std::string, std::string>())) {
      stored.markers.emplace_back(marker, section == "reasoning" ? Section::kReasoning : Section::kText);
    }
    if (const Json format = json.value("tool_format", Json()); !format.is_null())
      stored.tool_format = read_tool_format(format);
    const std::string chat_template = stored.has_chat_template ? json.at("chat_template") : "";
    read_definition(json.at("definition").get_ref<const std::string&>(), chat_template, stored);
    return stored;
  } catch (const Json::exception& error) {
    fail("The tokenizer in the file is damaged: ", error.what(), ".");
  }
}

void StoredTokenizer::check(const Tokenizer& tokenizer) const {
  for (const auto& [text, ids] : samples) {
    if (Tokens found = tokenizer.encode(text, true); found != ids) {
      fail("The tokenizer disagrees with the one that the model was exported with: it encodes ", written(text), " as ",
           written(found), ", not ", written(ids), ".");
    }
  }
}

Tokens StoredTokenizer::without_special(TokenSpan tokens) const {
  Tokens plain;
  std::ranges::copy_if(tokens, std::back_inserter(plain), [&](Token each) { return !special_tokens.contains(each); });
  return plain;
}

}  // namespace pomona::generation
