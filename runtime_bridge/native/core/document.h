// Reads the MessagePack body of a payload. A part that is missing or of another type is an error.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>

#include "core/envelope.h"
#include "core/values.h"

namespace pomona {

nlohmann::json unpack(Bytes body);

// A part of a body that is being read.
class Node {
 public:
  Node(const nlohmann::json& data, std::string_view place) : data_(&data), place_(place) {}

  bool is_null() const;
  bool is_text() const;
  bool is_list() const;

  Node operator[](std::string_view key) const;
  std::vector<Node> items() const;
  std::vector<Node> items(size_t count) const;
  std::vector<std::pair<std::string, Node>> entries() const;

  bool flag() const;
  int64_t integer() const;
  size_t index(size_t count) const;  // Below `count`.
  std::string text() const;
  std::string text_or_empty() const { return is_null() ? "" : text(); }
  Value constant() const;

  template <typename Read>
  auto each(Read read) const {
    std::vector<std::invoke_result_t<Read, const Node&>> results;
    for (const Node& item : items()) results.push_back(std::invoke(read, item));
    return results;
  }

 private:
  void require(bool holds) const;

  const nlohmann::json* data_;
  std::string_view place_;  // The nearest key.
};

// Opens an envelope, and gives `read` its body and version. An error of `read` says how the payload is damaged.
void read_document(Bytes data, std::string_view name, std::string_view magic, uint32_t newest_version,
                   const std::function<void(const Node&, uint32_t)>& read);

}  // namespace pomona
