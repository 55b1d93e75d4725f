#include "generation/constraints/schema_grammar.h"

#include <deque>
#include <map>

#include "core/error.h"
#include "core/values.h"
#include "generation/constraints/numbers.h"
#include "generation/constraints/patterns.h"
#include "generation/constraints/schema.h"
#include "generation/text/utf8.h"

namespace pomona::generation {
namespace {

constexpr size_t kLargestCount = 100'000;
// The rest of a JSON string. Half a surrogate pair is no character, and most parsers refuse it.
constexpr std::string_view kStringEnd =
    R"re(([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7]|)re"
    R"re([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2})*")re";

// Where a value stands, in a syntax with tags: it is the arguments, one argument, or within one.
enum class Place { kArguments, kArgument, kWithin };

struct Count {
  size_t least;
  std::optional<size_t> most;
};

class Converter {
 public:
  Converter(Grammar& grammar, Schemas& schemas, const ValueSyntax& syntax)
      : grammar_(grammar), schemas_(schemas), syntax_(syntax) {}

  Expression convert() {
    const Expression root = rule_for(schemas_.root(), "#", syntax_.has_tags() ? Place::kArguments : Place::kWithin);
    for (; !waiting_.empty(); waiting_.pop_front()) define(waiting_.front());
    return root;
  }

 private:
  struct Node {
    Json schema;
    std::string path;
    Place place;
    Expression rule;
  };

  // Equal schemas share a rule, which also ends a recursion.
  Expression rule_for(const Json& schema, const std::string& path, Place place = Place::kWithin) {
    Json flat = schemas_.flatten(schema, path);
    const auto [known, is_new] = rules_.try_emplace({flat.dump(), place});
    if (is_new) {
      known->second = grammar_.add_rule();
      waiting_.push_back(
          {std::move(flat), schema.contains("$ref") ? schema["$ref"].get<std::string>() : path, place, known->second});
    }
    return known->second;
  }

  Expression nothing(const Node& node, const std::string& why) {
    return grammar_.add_rule(message("at ", node.path, ", ", why));
  }

  [[noreturn]] void refuse(const Node& node, const std::string& what) const {
    fail(schemas_.name_at(node.path), " has ", what, ", which is not supported.");
  }

  void define(const Node& node) {
    auto allow = [&](const Expression& alternative) { grammar_.allow(node.rule, alternative); };
    const Json& schema = node.schema;
    if (const auto branches = schemas_.branches(schema, node.path); !branches.empty()) {
      if (schema.contains("oneOf")) schemas_.require_disjoint(branches, node.path);
      for (const Json& branch : branches) allow(rule_for(branch, node.path, node.place));
      return;
    }
    const std::string end = node.place == Place::kArgument ? syntax_.after_value : "";
    if (schema.contains("enum")) {
      if (node.place == Place::kArguments) refuse(node, "an enum or a const of all the arguments");
      const auto values = schemas_.values(schema, node.path);
      for (const Json& value : values) {
        allow(literal((value.is_string() && !end.empty() ? value.get<std::string>() : text_of(value)) + end));
      }
      if (values.empty()) allow(nothing(node, "no value of the enum or const meets the other keywords"));
      return;
    }
    const Types types = Schemas::written_types(schema);
    if (!types) allow(nothing(node, "the schema is false, or no type is left"));
    if (types & kNull) allow(literal("null" + end));
    if (types & kBoolean) allow(literal("true" + end)), allow(literal("false" + end));
    if (types & kInteger) allow(number(node, !(types & kFraction)) + literal(end));
    if (types & kString) allow(string(node));
    if (types & kArray) allow(array(node) + literal(end));
    if (types & kObject) allow(object(node) + literal(end));
  }

  std::string key_text(const std::string& key) const {
    return (syntax_.quote.empty() ? Json(key).dump() : key) + syntax_.colon;
  }

  std::string text_of(const Json& value) const {
    if (value.is_array())
      return message("[", joined(value, syntax_.comma, [&](const Json& each) { return text_of(each); }), "]");
    if (value.is_object()) {
      auto member = [&](const auto& each) { return key_text(each.key()) + text_of(each.value()); };
      return message("{", joined(value.items(), syntax_.comma, member), "}");
    }
    const bool is_raw = value.is_string() && !syntax_.quote.empty();
    return is_raw ? syntax_.quote + value.get<std::string>() + syntax_.quote : value.dump();
  }

  // A larger maximum is lowered, since no answer is that long.
  Count count_of(const Node& node, const std::string& unit) const {
    const double least = node.schema.value("min" + unit, 0.0), most = node.schema.value("max" + unit, -1.0);
    if (least > kLargestCount) refuse(node, message("a min", unit, " above ", kLargestCount));
    return {size_t(least), most < 0 ? std::nullopt : std::optional(size_t(std::min<double>(most, kLargestCount)))};
  }

  // xgrammar makes a regex one automaton, with masks that it computes beforehand, if that is all of a rule.
  Expression regex_rule(std::string_view pattern, bool is_in_json_string = false) {
    return shared(regex(pattern, is_in_json_string));
  }

  Expression shared(const Expression& body) {
    const auto [known, is_new] = bodies_.try_emplace(body.ebnf);
    return is_new ? known->second = grammar_.one_of({body}) : known->second;
  }

  Expression number(const Node& node, bool is_integer) {
    const auto pattern = number_pattern(node.schema, is_integer, schemas_.name_at(node.path));
    return pattern ? regex_rule(*pattern) : nothing(node, "the minimum, maximum or multipleOf leaves no number");
  }

  std::optional<std::string> pattern_of(const Node& node) const {
    const Json& schema = node.schema;
    const bool has_pattern = schema.contains("pattern"), has_format = schema.contains("format");
    if (!has_pattern && !has_format) return std::nullopt;
    if (has_pattern && has_format) refuse(node, "a pattern beside a format");
    if (has_pattern) {
      for (const char* length : {"minLength", "maxLength"}) {
        if (schema.contains(length)) refuse(node, message("a ", length, " beside a pattern"));
      }
      return checked_pattern(schema["pattern"].get<std::string>(), schemas_.name_at(node.path + "/pattern"), true);
    }
    const auto pattern = pattern_of_format(schema["format"]);
    if (!pattern) refuse(node, message("the format ", schema["format"]));
    if (schema.value("minLength", 0.0) > 1 || schema.contains("maxLength"))
      refuse(node, "a minLength or maxLength beside a format");
    return pattern;
  }

  Expression string(const Node& node) {
    const bool is_bare = node.place == Place::kArgument, is_json = !is_bare && syntax_.quote.empty();
    const std::string end = is_bare ? syntax_.after_value : is_json ? "\"" : syntax_.quote;
    const Expression start = literal(is_bare ? "" : end);
    if (const auto pattern = pattern_of(node)) return start + regex_rule(*pattern, true) + literal(end);
    const auto [least, most] = count_of(node, "Length");
    if (most && least > *most) return nothing(node, "minLength is above maxLength");
    // xgrammar counts quickly only a single class of characters. So those that are counted include no escape.
    const std::string mark = literal(first_character(end.substr(end.find_first_not_of(kWhiteSpace)))).ebnf;
    const Expression character{is_json ? R"([^"\\\x00-\x1f])" : message("[^", mark.substr(1, mark.size() - 2), "]")};
    if (most) return start + repeated(character, least, most) + literal(end);
    const Expression counted = start + repeated(character, least, least);
    return is_json ? counted + regex_rule(kStringEnd) : counted + grammar_.free_text({end}) + literal(end);
  }

  Expression array(const Node& node) {
    const auto [least, most] = count_of(node, "Items");
    if (most && least > *most) return nothing(node, "minItems is above maxItems");
    const Json prefix = node.schema.value("prefixItems", Json::array());
    const Json others = node.schema.value("items", Json(prefix.empty() || least > prefix.size()));
    const Expression other = rule_for(others, node.path + "/items"), comma = literal(syntax_.comma);
    // From the end: the items that repeat, then each of those that have a schema of their own, or else the first.
    const size_t single = std::min(std::max<size_t>(prefix.size(), 1), most.value_or(SIZE_MAX));
    Expression rest = literal("");
    if (most != single) {
      const auto room = most ? std::optional(*most - single) : std::nullopt;
      rest = repeated(grammar_.one_of({comma + other}), std::max(least, single + 1) - single, room);
      if (least <= single) rest = grammar_.optional(rest);
    }
    for (size_t i = single; i-- > 0;) {
      const Expression item = i < prefix.size() ? rule_for(prefix[i], message(node.path, "/prefixItems/", i)) : other;
      rest = (i ? comma + item : item) + rest;
      rest = i < least ? grammar_.one_of({rest}) : grammar_.optional(rest);
    }
    return literal("[") + rest + literal("]");
  }

  Expression object(const Node& node) {
    const Count count = count_of(node, "Properties");
    if (count.most && count.least > *count.most) return nothing(node, "minProperties is above maxProperties");
    const Json& schema = node.schema;
    const auto required = schema.value("required", std::vector<std::string>());
    std::vector<std::string> names;
    const Json properties = schema.value("properties", Json::object());
    for (const auto& each : properties.items()) names.push_back(each.key());
    for (const std::string& name : required) {
      if (!std::ranges::count(names, name)) names.push_back(name);
    }
    if (syntax_.sorts_keys) std::ranges::sort(names);
    const bool is_map = names.empty() && (!schema.contains("properties") || schema.contains("additionalProperties"));
    const Expression members = is_map ? map_members(node, count) : named_members(node, names, required, count);
    return node.place == Place::kArguments ? members : literal("{") + members + literal("}");
  }

  // They come in the order of `names`, and no others do. A rule stands for those that are left after so many.
  Expression named_members(const Node& node, const std::vector<std::string>& names,
                           const std::vector<std::string>& required, Count count) {
    if (node.schema.contains("propertyNames")) refuse(node, "propertyNames beside named properties");
    if (count.least > names.size()) refuse(node, "a minProperties above the number of its named properties");
    const size_t most = count.most.value_or(SIZE_MAX);
    const bool has_tags = node.place == Place::kArguments;
    const size_t counted = std::max({count.least, most < names.size() ? most : 0, size_t(1)});
    std::map<size_t, Expression> rules{{0, grammar_.add_rule()}};
    const Expression first = rules[0];
    for (const std::string& name : names) {
      const Expression key = literal(has_tags ? syntax_.before_key + name + syntax_.after_key : key_text(name));
      if (!syntax_.quote.empty() && name.find(syntax_.colon) != name.npos) refuse(node, "a property name with a colon");
      const Expression value = rule_for(property_schema(node.schema, name), node.path + "/properties/" + name,
                                        has_tags ? Place::kArgument : Place::kWithin);
      std::map<size_t, Expression> next;
      auto after = [&](size_t written) {
        return next.contains(written) ? next[written] : next[written] = grammar_.add_rule();
      };
      for (const auto& [written, rule] : rules) {
        const Expression comma = literal(written && !has_tags ? syntax_.comma : "");
        grammar_.allow(rule, written == most ? nothing(node, "maxProperties is below the number that are required")
                                             : comma + key + value + after(std::min(written + 1, counted)));
        if (!std::ranges::count(required, name)) grammar_.allow(rule, after(written));
      }
      rules = std::move(next);
    }
    for (const auto& [written, rule] : rules) {
      grammar_.allow(rule, written >= count.least ? literal("") : nothing(node, "minProperties cannot be reached"));
    }
    return first;
  }

  Expression map_members(const Node& node, Count count) {
    if (count.least > 1) refuse(node, "a minProperties above 1 with no named properties");  // Keys might repeat.
    const bool has_tags = node.place == Place::kArguments;
    Expression key;
    if (has_tags || !syntax_.quote.empty()) {
      if (node.schema.contains("propertyNames")) refuse(node, "propertyNames in a tool format with bare keys");
      key = literal(has_tags ? syntax_.before_key : "") + regex_rule(R"([A-Za-z_]\w*)");
    } else {
      key = rule_for(both({{"type", "string"}}, node.schema.value("propertyNames", Json(true))),
                     node.path + "/propertyNames");
    }
    const Expression member =
        key + literal(has_tags ? syntax_.after_key : syntax_.colon) +
        rule_for(node.schema.value("additionalProperties", Json(true)), node.path + "/additionalProperties",
                 has_tags ? Place::kArgument : Place::kWithin);
    if (count.most == 0u) return literal("");
    const Expression more = grammar_.one_of({literal(has_tags ? "" : syntax_.comma) + member});
    const Expression all = member + repeated(more, 0, count.most ? std::optional(*count.most - 1) : std::nullopt);
    return count.least ? all : grammar_.optional(all);
  }

  Grammar& grammar_;
  Schemas& schemas_;
  const ValueSyntax& syntax_;
  std::map<std::pair<std::string, Place>, Expression> rules_;
  std::map<std::string, Expression> bodies_;
  std::deque<Node> waiting_;
};

}  // namespace

Expression add_schema(Grammar& grammar, const std::string& schema, const ValueSyntax& syntax, const std::string& name) {
  Schemas schemas(Json::parse(schema), name);
  const Expression rule = Converter(grammar, schemas, syntax).convert();
  if (const auto obstacle = grammar.obstacle(rule)) fail(name, " cannot be satisfied: ", *obstacle, ".");
  return rule;
}

}  // namespace pomona::generation
