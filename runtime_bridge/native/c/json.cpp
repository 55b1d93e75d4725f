#include "c/json.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace {

constexpr int kMaxDepth = 128;  // Swift walks and frees a value recursively.

// nlohmann's SAX interface.
struct Events {
  void* context;
  void (*receive)(void*, const PomonaJsonEvent*);
  int depth = 0;

  bool give(PomonaJsonKind kind, int64_t integer = 0, double number = 0, std::string_view text = "") {
    const PomonaJsonEvent event{kind, integer, number, text.data(), text.size()};
    receive(context, &event);
    return true;
  }
  bool start() {
    if (++depth > kMaxDepth) pomona::fail("it is nested more than ", kMaxDepth, " levels deep");
    return give(kPomonaJsonStart);
  }
  bool end(PomonaJsonKind kind) {
    --depth;
    return give(kind);
  }

  bool null() { return give(kPomonaJsonNull); }
  bool boolean(bool value) { return give(kPomonaJsonBool, value); }
  bool number_integer(int64_t value) { return give(kPomonaJsonInt, value); }
  bool number_unsigned(uint64_t value) { return value > INT64_MAX ? number_float(value, "") : number_integer(value); }
  bool number_float(double value, const std::string&) { return give(kPomonaJsonDouble, 0, value); }
  bool string(const std::string& text) { return give(kPomonaJsonString, 0, 0, text); }
  bool key(const std::string& text) { return give(kPomonaJsonKey, 0, 0, text); }
  bool start_array(size_t) { return start(); }
  bool start_object(size_t) { return start(); }
  bool end_array() { return end(kPomonaJsonArrayEnd); }
  bool end_object() { return end(kPomonaJsonObjectEnd); }
  bool binary(const nlohmann::json::binary_t&) { return false; }
  bool parse_error(size_t, const std::string&, const std::exception& error) { pomona::fail(error.what()); }
};

}  // namespace

char* pomona_parse_json(const char* text, size_t length, void* context,
                        void (*receive)(void*, const PomonaJsonEvent*)) try {
  Events events{context, receive};
  nlohmann::json::sax_parse(text, text + length, &events);
  return nullptr;
} catch (const std::exception& error) {
  return strdup(pomona::message("The JSON cannot be read: ", error.what(), ".").c_str());
}
