#include "generation/text/tool_calls.h"

#include <iomanip>
#include <utility>

#include "core/error.h"
#include "core/values.h"
#include "generation/constraints/schema.h"

namespace pomona::generation {
namespace {

constexpr size_t kDeepestValue = 100;

// transformers takes a function with or without the {"type": "function"} around it.
Tool tool_of(const Json& given) {
  const Json& function = given.contains("function") ? given["function"] : given;
  if (!function.contains("name") || !function["name"].is_string() || function["name"] == "") {
    fail(R"(A tool must be {"type": "function", "function": {"name": ..., "parameters": ...}}, and one has no name.)");
  }
  Json parameters = function.value("parameters", Json());
  if (parameters.empty()) parameters = {{"properties", Json::object()}};
  if (!parameters.is_object() || *parameters.emplace("type", "object").first != "object") {
    fail("The parameters of the tool ", function["name"], " must be the JSON Schema of an object.");
  }
  return {function["name"], parameters.dump()};
}

// Each method consumes what it reads, and throws `Mismatch` if the text is something else.
class Reader {
 public:
  struct Mismatch {};

  Reader(std::string_view text, const ValueSyntax& syntax) : text_(text), syntax_(syntax) {}

  bool is_at(std::string_view expected) const { return text_.starts_with(expected); }
  bool has_only(std::string_view expected) const { return text_ == expected; }

  bool skips(std::string_view expected) {
    if (!is_at(expected)) return false;
    text_.remove_prefix(expected.size());
    return true;
  }

  void expect(std::string_view expected) {
    if (!skips(expected)) throw Mismatch();
  }

  Json arguments(const Tool& tool) { return syntax_.has_tags() ? tagged(Json::parse(tool.parameters)) : value(0); }

 private:
  std::string_view take(size_t length) {
    if (length > text_.size()) throw Mismatch();
    return std::exchange(text_, text_.substr(length)).substr(0, length);
  }

  std::string_view until(std::string_view end) {
    const std::string_view before = take(text_.find(end));
    expect(end);
    return before;
  }

  static Json parsed(std::string_view text) {
    Json json = Json::parse(text, nullptr, false);
    if (json.is_discarded()) throw Mismatch();
    return json;
  }

  Json json_string() {
    size_t end = 1;
    while (end < text_.size() && text_[end] != '"') end += text_[end] == '\\' ? 2 : 1;
    return parsed(take(end + 1));
  }

  template <typename Item>
  void list(std::string_view end, Item read_item) {
    if (skips(end)) return;
    do read_item();
    while (skips(syntax_.comma));
    expect(end);
  }

  std::string key() {
    if (!syntax_.quote.empty()) return std::string(until(syntax_.colon));
    if (!is_at("\"")) throw Mismatch();
    const Json name = json_string();
    expect(syntax_.colon);
    return name;
  }

  Json value(size_t depth) {
    if (depth > kDeepestValue) throw Mismatch();
    if (syntax_.quote.empty() && is_at("\"")) return json_string();
    if (!syntax_.quote.empty() && skips(syntax_.quote)) return until(syntax_.quote);
    Json items = Json::array(), members = Json::object();
    if (skips("[")) {
      list("]", [&] { items.push_back(value(depth + 1)); });
      return items;
    }
    if (!skips("{")) return parsed(take(std::min(text_.find_first_of(",]}"), text_.size())));
    list("}", [&] {
      const std::string name = key();
      members[name] = value(depth + 1);
    });
    return members;
  }

  // A string has no quotes here, so only the schema can tell the text "5" from the number.
  Json tagged(const Json& parameters) {
    Schemas schemas(parameters, "The parameters");
    Json members = Json::object();
    while (skips(syntax_.before_key)) {
      const std::string name(until(syntax_.after_key));
      const std::string_view text = until(syntax_.after_value);
      members[name] = text;
      try {
        Reader inner(text, syntax_);
        const Json read = inner.value(1);
        const bool fits = type_of(read) & schemas.types_of_property(name) & ~kString;
        if (fits && inner.has_only("")) members[name] = read;
      } catch (const Mismatch&) {  // It is a string.
      }
    }
    return members;
  }

  std::string_view text_;
  const ValueSyntax& syntax_;
};

}  // namespace

std::vector<Tool> callable_tools(const Options& options) {
  std::vector<Tool> tools;
  for (const Json& each : Json::parse(options.chat.tools.value_or("[]"))) {
    Tool tool = tool_of(each);
    if (std::ranges::count(tools, tool.name, &Tool::name)) fail("Two tools have the name ", written(tool.name), ".");
    tools.push_back(std::move(tool));
  }
  const std::string& choice = options.tool_choice;
  if (choice == "none") return {};
  if (choice == "required" && tools.empty()) fail("tool_choice needs tools.");
  if (choice == "auto" || choice == "required") return tools;
  if (auto named = std::ranges::find(tools, choice, &Tool::name); named != tools.end()) return {*named};
  fail("tool_choice must be auto, required, none or a tool's name (",
       joined(tools, ", ", [](const Tool& tool) { return tool.name; }), "), not ", written(choice), ".");
}

std::vector<ToolCall> parse_tool_calls(std::string_view text, const CallForm& form, const ValueSyntax& syntax,
                                       const std::vector<Tool>& tools, size_t earlier_calls) try {
  Reader reader(text, syntax);
  reader.expect(form.opening);
  std::vector<ToolCall> calls;
  while (true) {
    const Tool* called = nullptr;  // One name may start with another.
    for (const Tool& tool : tools) {
      if (reader.is_at(tool.name + form.middle) && (!called || tool.name.size() > called->name.size())) called = &tool;
    }
    if (!called) return {};
    reader.expect(called->name + form.middle);
    // Mistral's templates demand nine letters or digits.
    const std::string id = message("call", std::setw(5), std::setfill('0'), earlier_calls + calls.size() + 1);
    calls.push_back({id, called->name, reader.arguments(*called).dump()});
    if (reader.has_only(form.closing)) return calls;
    reader.expect(form.separator);
  }
} catch (const Reader::Mismatch&) {
  return {};
}

}  // namespace pomona::generation
