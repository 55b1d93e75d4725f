#include "generation/constraints/schema.h"

#include <charconv>
#include <cmath>
#include <map>
#include <set>

#include "core/error.h"
#include "generation/text/utf8.h"

namespace pomona::generation {
namespace {

constexpr size_t kLongestChain = 32;  // Of $ref, allOf and anyOf, with no object or array between them.
// References can make a small schema stand for a huge one, so the bytes that are looked at are counted.
constexpr size_t kMostWork = 20'000'000, kWorkOfSchema = 100;
constexpr Types kNumber = kInteger | kFraction;

struct Kind {
  const char* name;
  bool (*holds)(const Json&);
};

bool is_schema(const Json& value) { return value.is_object() || value.is_boolean(); }

const Kind kANumber{"a number", [](const Json& x) { return x.is_number(); }};
const Kind kACount{"a whole number from 0", [](const Json& x) { return type_of(x) == kInteger && x >= 0; }};
const Kind kAText{"a text", [](const Json& x) { return x.is_string(); }};
const Kind kAFlag{"true or false", [](const Json& x) { return x.is_boolean(); }};
const Kind kASchema{"a schema", is_schema};
const Kind kAList{"a list", [](const Json& x) { return x.is_array(); }};
const Kind kAnObject{"an object", [](const Json& x) { return x.is_object(); }};
const Kind kTexts{"a list of texts",
                  [](const Json& x) { return x.is_array() && std::all_of(x.begin(), x.end(), kAText.holds); }};

struct Keyword {
  const Kind& kind;
  Types types;  // Those that it restricts, if not all.
};

const std::map<std::string, Keyword> kKeywords = {{"$ref", {kAText, 0}},
                                                  {"allOf", {kAList, 0}},
                                                  {"anyOf", {kAList, 0}},
                                                  {"oneOf", {kAList, 0}},
                                                  {"enum", {kAList, 0}},
                                                  {"minimum", {kANumber, kNumber}},
                                                  {"maximum", {kANumber, kNumber}},
                                                  {"exclusiveMinimum", {kANumber, kNumber}},
                                                  {"exclusiveMaximum", {kANumber, kNumber}},
                                                  {"multipleOf", {kANumber, kNumber}},
                                                  {"minLength", {kACount, kString}},
                                                  {"maxLength", {kACount, kString}},
                                                  {"pattern", {kAText, kString}},
                                                  {"format", {kAText, kString}},
                                                  {"items", {kASchema, kArray}},
                                                  {"prefixItems", {kAList, kArray}},
                                                  {"minItems", {kACount, kArray}},
                                                  {"maxItems", {kACount, kArray}},
                                                  {"uniqueItems", {kAFlag, kArray}},
                                                  {"properties", {kAnObject, kObject}},
                                                  {"required", {kTexts, kObject}},
                                                  {"additionalProperties", {kASchema, kObject}},
                                                  {"propertyNames", {kASchema, kObject}},
                                                  {"minProperties", {kACount, kObject}},
                                                  {"maxProperties", {kACount, kObject}}};

// They restrict no value. Neither does a keyword that starts with "x-".
const std::set<std::string> kAnnotations = {"$schema",        "$id",           "$comment",    "$defs",
                                            "definitions",    "title",         "description", "default",
                                            "examples",       "example",       "deprecated",  "readOnly",
                                            "writeOnly",      "discriminator", "nullable",    "contentMediaType",
                                            "contentEncoding"};

const std::map<std::string, Types> kTypeNames = {{"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger},
                                                 {"number", kNumber}, {"string", kString},   {"array", kArray},
                                                 {"object", kObject}};

Types named_types(const Json& names, const std::string& where) {
  Types types = 0;
  for (const Json& name : names.is_array() ? names : Json::array({names})) {
    const auto found = name.is_string() ? kTypeNames.find(name) : kTypeNames.end();
    if (found == kTypeNames.end()) fail(where, " has the type ", name, ", which JSON Schema does not have.");
    types |= found->second;
  }
  return types;
}

Json names_of(Types types) {
  Json names = Json::array();
  for (const auto& [name, each] : kTypeNames) {
    if ((types & each) == each) names.push_back(name);
  }
  return names;
}

Types declared_types(const Json& flat) { return flat.contains("type") ? named_types(flat["type"], "") : kAnyType; }

bool has(const Json& list, const Json& value) { return std::find(list.begin(), list.end(), value) != list.end(); }

// Its additionalProperties apply to those that only `other` names, also once the two have been merged.
void name_properties_of(const Json& other, Json& flat) {
  if (!other.contains("properties") || !flat.contains("additionalProperties")) return;
  const Json additional = flat["additionalProperties"];
  for (const auto& each : other["properties"].items()) flat["properties"].emplace(each.key(), Json(additional));
}

// Whether the value meets a keyword for its type, if that is one of those which are checked here.
std::optional<bool> meets(const Json& value, const std::string& keyword, const Json& limit) {
  if (keyword == "minimum") return value >= limit;
  if (keyword == "maximum") return value <= limit;
  if (keyword == "exclusiveMinimum") return value > limit;
  if (keyword == "exclusiveMaximum") return value < limit;
  if (keyword == "multipleOf") return std::fmod(value.get<double>(), limit.get<double>()) == 0;
  if (keyword == "minLength") return count_characters(value.get<std::string>()) >= limit.get<double>();
  if (keyword == "maxLength") return count_characters(value.get<std::string>()) <= limit.get<double>();
  return keyword == "format" ? std::optional(true) : std::nullopt;
}

std::string percent_decoded(std::string text) {
  for (size_t at = 0; (at = text.find('%', at)) != text.npos && at + 2 < text.size(); ++at) {
    uint8_t byte = 0;
    if (std::from_chars(&text[at + 1], &text[at + 3], byte, 16).ptr == &text[at + 3]) text.replace(at, 3, 1, byte);
  }
  return text;
}

const Json* target_of(const std::string& reference, const Json& root) try {
  return reference.starts_with('#') ? &root.at(Json::json_pointer(percent_decoded(reference.substr(1)))) : nullptr;
} catch (const Json::exception&) {
  return nullptr;
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number()) return value.get<double>() == std::floor(value.get<double>()) ? kInteger : kFraction;
  return kTypeNames.at(value.type_name());
}

Json both(const Json& first, const Json& second) { return {{"allOf", Json::array({first, second})}}; }

void Schemas::spend(const Json& schema) {
  work_ += kWorkOfSchema + schema.dump().size();
  if (work_ > kMostWork) fail(name_, " is too large once its $ref, allOf and oneOf are expanded.");
}

Json Schemas::flatten(const Json& schema, const std::string& path, size_t depth) {
  const std::string where = name_at(path);
  if (!is_schema(schema)) fail(where, " must be an object, true or false, not ", schema.type_name(), ".");
  if (depth > kLongestChain)
    fail(where, " has a $ref or allOf that leads to itself, or through more than ", kLongestChain, " others.");
  if (schema.is_boolean()) return schema == true ? Json::object() : Json{{"type", Json::array()}};
  Json flat = Json::object();
  for (const auto& [key, value] : schema.items()) {
    if (kAnnotations.contains(key) || key.starts_with("x-") || key == "const") continue;
    const auto keyword = kKeywords.find(key);
    if (key == "type") {
      named_types(value, where);
    } else if (keyword == kKeywords.end() || (key == "uniqueItems" && value == true)) {
      fail(where, " has the keyword ", Json(key), ", which is not supported.");
    } else if (!keyword->second.kind.holds(value)) {
      fail(where, " has a ", key, " that is not ", keyword->second.kind.name, ".");
    }
    if (key != "$ref" && key != "allOf") flat[key] = value;
  }
  spend(flat);
  if (schema.contains("const")) merge(flat, {{"enum", Json::array({schema["const"]})}}, path);
  if (schema.contains("$ref")) {
    const Json* target = target_of(schema["$ref"], root_);
    if (!target) fail(where, " has the $ref ", schema["$ref"], ", which is no path within the schema.");
    merge(flat, flatten(*target, schema["$ref"], depth + 1), path);
  }
  for (const Json& each : schema.value("allOf", Json::array()))
    merge(flat, flatten(each, path + "/allOf", depth + 1), path);
  return flat;
}

void Schemas::merge(Json& flat, Json other, const std::string& path) const {
  auto refuse = [&](const std::string& key) {
    fail(name_at(path), " combines two schemas that differ in ", key, ", which is not supported.");
  };
  name_properties_of(other, flat);
  name_properties_of(flat, other);
  auto has_items = [](const Json& each) { return each.contains("items") || each.contains("prefixItems"); };
  if (has_items(flat) && has_items(other) && flat.contains("prefixItems") != other.contains("prefixItems"))
    refuse("prefixItems");
  for (const auto& [key, value] : other.items()) {
    Json& own = *flat.emplace(key, Json(value)).first;
    if (own == value) continue;
    if (key == "type") {
      own = names_of(declared_types(flat) & declared_types(other));
    } else if (key.starts_with("min") || key == "exclusiveMinimum") {
      own = std::max(own, value);
    } else if (key.starts_with("max") || key == "exclusiveMaximum") {
      own = std::min(own, value);
    } else if (key == "required") {
      own.insert(own.end(), value.begin(), value.end());
    } else if (key == "enum") {
      const Json& others = value;
      std::erase_if(own.get_ref<Json::array_t&>(), [&](const Json& each) { return !has(others, each); });
    } else if (key == "properties") {
      for (const auto& [name, schema] : value.items())
        own[name] = own.contains(name) ? both(own[name], schema) : schema;
    } else if (&kKeywords.at(key).kind == &kASchema) {
      own = both(own, value);
    } else {
      refuse(key);
    }
  }
}

Types Schemas::written_types(const Json& flat) {
  if (flat.contains("type")) return declared_types(flat);
  Types types = 0;
  for (const auto& each : flat.items()) types |= kKeywords.at(each.key()).types;
  return types ? types : kAnyType;
}

std::vector<Json> Schemas::values(const Json& flat, const std::string& path) const {
  std::vector<Json> kept;
  for (const Json& value : flat["enum"]) {
    bool is_valid = type_of(value) & declared_types(flat);
    for (const auto& [key, limit] : flat.items()) {
      if (!is_valid || key == "type" || !(kKeywords.at(key).types & type_of(value))) continue;
      const auto verdict = meets(value, key, limit);
      if (!verdict) fail(name_at(path), " has ", key, " beside an enum or a const, which is not supported.");
      is_valid = *verdict;
    }
    if (is_valid) kept.push_back(value);
  }
  return kept;
}

std::vector<Json> Schemas::branches(const Json& flat, const std::string& path) {
  const std::string key = flat.contains("oneOf") ? "oneOf" : "anyOf";
  if (!flat.contains(key)) return {};
  if (flat[key].empty()) fail(name_at(path), " has an empty ", key, ".");
  Json rest = flat;
  rest.erase(key);
  std::vector<Json> all;
  for (const Json& each : flat[key]) all.push_back(flatten(both(rest, each), message(path, "/", key, "/", all.size())));
  return all;
}

void Schemas::require_disjoint(const std::vector<Json>& branches, const std::string& path) {
  for (size_t i = 0; i < branches.size(); ++i) {
    for (size_t j = 0; j < branches.size(); ++j) {
      if (i == j || excludes(branches[i], branches[j], path)) continue;
      fail(name_at(path), " has a oneOf whose branches ", i, " and ", j, " may overlap, which is not supported. ",
           "Tell them apart by their type or by a required const, or use anyOf.");
    }
  }
}

Types Schemas::types(const Json& flat, bool is_written, const std::string& path, size_t depth) {
  if (depth > kLongestChain) return kAnyType;
  Types found = 0;
  const std::vector<Json> all = branches(flat, path);
  for (const Json& each : all) found |= types(each, is_written, path, depth + 1);
  if (!all.empty()) return found;
  if (!flat.contains("enum")) return is_written ? written_types(flat) : declared_types(flat);
  for (const Json& value : values(flat, path)) found |= type_of(value);
  return found;
}

// Whether it is certain that no value written for the first schema is valid under the second.
bool Schemas::excludes(const Json& written, const Json& other, const std::string& path, size_t depth) {
  if (depth > kLongestChain) return false;
  spend(written);
  const Types shared = types(written, true, path) & types(other, false, path);
  if (!shared) return true;
  if (written.contains("enum") && other.contains("enum")) {
    auto is_shared = [&](const Json& value) { return value.is_structured() || has(other["enum"], value); };
    return std::ranges::none_of(values(written, path), is_shared);
  }
  if (shared != kObject || !written.contains("properties") || written["properties"].empty() ||
      written.contains("anyOf") || written.contains("oneOf")) {
    return false;
  }
  const Json &own = written["properties"], required = written.value("required", Json::array());
  for (const Json& name : other.value("required", Json::array())) {  // Only properties that are named get written.
    if (!own.contains(name.get<std::string>()) && !has(required, name)) return true;
  }
  return std::any_of(required.begin(), required.end(), [&](const Json& name) {
    return excludes(flatten(property_schema(written, name), path), flatten(property_schema(other, name), path), path,
                    depth + 1);
  });
}

Types Schemas::types_of_property(const std::string& name) {
  Types found = 0;
  std::vector<Json> objects = {flatten(root_, "#")};
  if (auto all = branches(objects[0], "#"); !all.empty()) objects = std::move(all);
  for (const Json& each : objects) found |= types(flatten(property_schema(each, name), "#"), true, "#");
  return found;
}

Json property_schema(const Json& flat, const std::string& name) {
  const bool is_named = flat.contains("properties") && flat["properties"].contains(name);
  return is_named ? flat["properties"][name] : flat.value("additionalProperties", Json(true));
}

}  // namespace pomona::generation
