#include "core/document.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace pomona {
namespace {

using Json = nlohmann::json;

constexpr size_t kDeepestNesting = 200;

// The parser recurses, and reserves what a list claims to need, so both are bounded before it builds anything.
struct Limits : nlohmann::json_sax<Json> {
  size_t depth = 0, longest;
  explicit Limits(size_t bytes) : longest(bytes) {}

  bool enter(size_t length) {
    if (++depth > kDeepestNesting || length > longest)
      fail("it nests too deeply, or a list is longer than the payload");
    return true;
  }
  bool start_array(size_t length) override { return enter(length); }
  bool start_object(size_t length) override { return enter(length); }
  bool end_array() override { return depth--; }
  bool end_object() override { return depth--; }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }
  bool key(std::string&) override { return true; }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override { fail(error.what()); }
};

}  // namespace

Json unpack(Bytes body) {
  Limits limits(body.size());
  Json::sax_parse(body.begin(), body.end(), &limits, Json::input_format_t::msgpack);
  return Json::from_msgpack(body.begin(), body.end());
}

void Node::require(bool holds) const {
  if (!holds) fail("its ", place_, " has the wrong form");
}

bool Node::is_null() const { return data_->is_null(); }
bool Node::is_text() const { return data_->is_string(); }
bool Node::is_list() const { return data_->is_array(); }

Node Node::operator[](std::string_view key) const {
  auto found = data_->find(key);
  require(found != data_->end());
  return {*found, found.key()};
}

std::vector<Node> Node::items() const {
  require(is_list());
  std::vector<Node> items;
  for (const Json& item : *data_) items.emplace_back(item, place_);
  return items;
}

std::vector<Node> Node::items(size_t count) const {
  require(data_->size() == count);
  return items();
}

std::vector<std::pair<std::string, Node>> Node::entries() const {
  require(data_->is_object());
  std::vector<std::pair<std::string, Node>> entries;
  for (const auto& [key, item] : data_->get_ref<const Json::object_t&>()) entries.emplace_back(key, Node(item, place_));
  return entries;
}

bool Node::flag() const {
  require(data_->is_boolean());
  return data_->get<bool>();
}

int64_t Node::integer() const {
  require(data_->is_number_unsigned() ? data_->get<uint64_t>() <= INT64_MAX : data_->is_number_integer());
  return data_->get<int64_t>();
}

size_t Node::index(size_t count) const {
  if (uint64_t(integer()) >= count) fail("its ", place_, " names something that does not exist");
  return integer();
}

std::string Node::text() const {
  require(is_text());
  return data_->get<std::string>();
}

Value Node::constant() const {
  if (is_null()) return {};
  if (is_text()) return text();
  if (data_->is_boolean()) return flag();
  if (data_->is_number_float()) return data_->get<double>();
  return integer();
}

void read_document(Bytes data, std::string_view name, std::string_view magic, uint32_t newest_version,
                   const std::function<void(const Node&, uint32_t)>& read) {
  Bytes body = open_envelope(data, name, magic, newest_version);
  uint32_t version;
  std::memcpy(&version, &data[magic.size()], sizeof version);
  try {
    read(Node(unpack(body), "body"), version);
  } catch (const std::exception& error) {
    fail("The ", name, " is damaged: ", error.what(), ".");
  }
}

}  // namespace pomona
