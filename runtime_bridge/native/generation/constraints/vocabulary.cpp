#include "generation/constraints/vocabulary.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "generation/engine.h"
#include "generation/text/utf8.h"

namespace pomona::generation {
namespace {

using Definition = nlohmann::json;  // tokenizer.json

constexpr size_t kMostTokens = 1 << 24;

bool has_decoder(const Definition& decoder, const char* type) {
  if (!decoder.is_object()) return false;
  const Definition inner = decoder.value("decoders", Definition::array());
  return decoder.at("type") == type ||
         std::any_of(inner.begin(), inner.end(), [&](auto& each) { return has_decoder(each, type); });
}

// GPT-2's alphabet: a byte that can be printed stands for itself, and the others take the characters from U+0100 on.
std::string from_byte_level(const std::string& piece) {
  static const auto bytes = [] {
    std::map<std::string, char, std::less<>> all;
    for (int byte = 0, unused = 0x100; byte < 0x100; ++byte) {
      const int code = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD) ? byte : unused++;
      all[code < 0x80 ? std::string(1, code) : std::string{char(0xC0 | code >> 6), char(0x80 | (code & 0x3F))}] = byte;
    }
    return all;
  }();
  std::string decoded;
  for (std::string_view rest = piece; !rest.empty();) {
    const auto found = bytes.find(first_character(rest));
    if (found == bytes.end()) return piece;  // As the decoder does, for an added token.
    decoded += found->second;
    rest.remove_prefix(found->first.size());
  }
  return decoded;
}

std::string from_sentencepiece(std::string piece, bool has_byte_fallback) {
  if (has_byte_fallback && piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>')) {
    return std::string(1, std::strtol(&piece[3], nullptr, 16));
  }
  constexpr std::string_view kSpace = "\u2581";
  for (size_t at; (at = piece.find(kSpace)) != piece.npos;) piece.replace(at, kSpace.size(), 1, ' ');
  return piece;
}

std::vector<std::string> pieces_of(const Definition& definition) {
  std::vector<std::string> pieces;
  auto set = [&](size_t id, const std::string& piece) {
    if (id >= kMostTokens) fail("The tokenizer in the file is damaged: it has the token id ", id, ".");
    pieces.resize(std::max(pieces.size(), id + 1));
    pieces[id] = piece;
  };
  const Definition& vocabulary = definition.at("model").at("vocab");  // Unigram's is a list of pieces with scores.
  for (const auto& [key, value] : vocabulary.items()) {
    vocabulary.is_array() ? set(pieces.size(), value.at(0)) : set(value, key);
  }
  for (const Definition& added : definition.at("added_tokens")) set(added.at("id"), added.at("content"));
  return pieces;
}

// All the texts with which the model marks its reasoning and its calls.
std::string format_text(const StoredTokenizer& stored) {
  const auto& [forms, syntax] = stored.tool_format;
  std::string text = syntax.quote + syntax.before_key + syntax.after_key + syntax.after_value;
  for (const CallForm& form : forms) text += form.trigger + form.opening + form.middle + form.separator + form.closing;
  for (const auto& marker : stored.markers) text += marker.first;
  return text;
}

Utf8State state_after(Utf8State state, uint8_t byte) {
  using enum Utf8State;
  auto within = [&](int least, int most, Utf8State next) { return least <= byte && byte <= most ? next : kInvalid; };
  switch (state) {
    case kWhole:
      if (byte < 0xE0) return byte < 0x80 ? kWhole : within(0xC2, 0xDF, kNeeds1);
      if (byte < 0xF0) return byte == 0xE0 ? kAfterE0 : byte == 0xED ? kAfterED : kNeeds2;
      return byte == 0xF0 ? kAfterF0 : byte == 0xF4 ? kAfterF4 : within(0xF1, 0xF3, kNeeds3);
    case kNeeds1:
      return within(0x80, 0xBF, kWhole);
    case kNeeds2:
      return within(0x80, 0xBF, kNeeds1);
    case kNeeds3:
      return within(0x80, 0xBF, kNeeds2);
    case kAfterE0:
      return within(0xA0, 0xBF, kNeeds1);
    case kAfterED:
      return within(0x80, 0x9F, kNeeds1);
    case kAfterF0:
      return within(0x90, 0xBF, kNeeds2);
    case kAfterF4:
      return within(0x80, 0x8F, kNeeds2);
    default:
      return kInvalid;
  }
}

}  // namespace

Utf8State state_after(Utf8State state, std::string_view bytes) {
  for (uint8_t byte : bytes) state = state_after(state, byte);
  return state;
}

Vocabulary::Vocabulary(const Engine& engine) {
  const StoredTokenizer& stored = engine.stored_tokenizer();
  const Tokens& stop_ids = engine.decoding().stop_ids;
  const Definition definition = Definition::parse(
      Definition::parse(*StoredTokenizer::json_of(engine.model())).at("definition").get_ref<const std::string&>());
  const Definition& decoder = definition.at("decoder");
  const bool has_byte_fallback = has_decoder(decoder, "ByteFallback");
  is_sentencepiece_ = !has_decoder(decoder, "ByteLevel");
  if (is_sentencepiece_ && !has_byte_fallback && !has_decoder(decoder, "Metaspace")) {
    fail(engine.name(),
         " has neither a byte-level nor a SentencePiece tokenizer, which a schema, a regex or tools need.");
  }
  for (const std::string& piece : pieces_of(definition)) {
    tokens_.push_back(is_sentencepiece_ ? from_sentencepiece(piece, has_byte_fallback) : from_byte_level(piece));
  }
  const std::string format = format_text(stored);
  for (const auto& [token, text] : stored.special_tokens)
    tokens_.at(token) = format.find(text) == format.npos ? "" : text;
  Tokens known_stops;
  std::ranges::copy_if(stop_ids, std::back_inserter(known_stops), [&](size_t token) { return token < size(); });
  if (known_stops.empty()) fail(engine.name(), " has no stop token, which a schema, a regex or tools need.");
  for (Token token : known_stops) tokens_[token].clear();
  for (size_t state = 0; state < valid_after_.size(); ++state) {
    Mask& mask = valid_after_[state];
    mask.resize((size() + 31) / 32);
    for (size_t token = 0; token < size(); ++token) {
      if (state_after(Utf8State(state), tokens_[token]) != Utf8State::kInvalid) mask[token / 32] |= 1u << token % 32;
    }
  }
  compiler_ = engine.tokenizer().grammar_compiler(tokens_, known_stops);
}

std::unique_ptr<Matcher> Vocabulary::matcher(const std::string& ebnf) const try {
  return compiler_->matcher(ebnf);
} catch (const Error& error) {
  std::string_view reason = without_trailing_space(error.what());
  // xgrammar starts with the time, its own source line and a rule of ours.
  if (const size_t at = reason.find("with regex "); at != reason.npos) reason.remove_prefix(at + 5);
  fail("The grammar cannot be compiled: ", reason);
}

}  // namespace pomona::generation
