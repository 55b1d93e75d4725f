// Reads a JSON Schema: checks its keywords, resolves its references, and says what it allows.
#pragma once

#include <string>

#include "generation/text/json_value.h"

namespace pomona::generation {

// A set of these. JSON Schema's "number" is kInteger | kFraction.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64;
inline constexpr Types kAnyType = 127;

Types type_of(const Json& value);

// A schema that asks for both.
Json both(const Json& first, const Json& second);

// The schema that an object's schema gives to the property of that name.
Json property_schema(const Json& flat, const std::string& name);

// The schemas within one document. A `path` is where one stands in it, such as "#/properties/age".
class Schemas {
 public:
  // `name` stands for the document in errors.
  Schemas(Json root, std::string name) : root_(std::move(root)), name_(std::move(name)) {}

  const Json& root() const { return root_; }
  std::string name_at(const std::string& path) const { return name_ + " at " + path; }

  // An equal schema with no $ref, allOf, const or annotation at its top. It fails on
  // any keyword that a grammar would not enforce. The other methods take such flat schemas.
  Json flatten(const Json& schema, const std::string& path, size_t depth = 0);

  // The types to write. A schema that names none gets those for which it has keywords.
  static Types written_types(const Json& flat);
  // Those of its enum's values that meet its other keywords.
  std::vector<Json> values(const Json& flat, const std::string& path) const;
  // One schema for each branch of its anyOf or oneOf, or none.
  std::vector<Json> branches(const Json& flat, const std::string& path);
  // Fails unless it is certain that no value which is written for one branch matches another.
  void require_disjoint(const std::vector<Json>& branches, const std::string& path);

  // The types that a property of the root may have.
  Types types_of_property(const std::string& name);

 private:
  void spend(const Json& schema);
  void merge(Json& flat, Json other, const std::string& path) const;
  Types types(const Json& flat, bool is_written, const std::string& path, size_t depth = 0);
  bool excludes(const Json& written, const Json& other, const std::string& path, size_t depth = 0);

  Json root_;
  std::string name_;
  size_t work_ = 0;
};

}  // namespace pomona::generation
