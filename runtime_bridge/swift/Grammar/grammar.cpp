#include "grammar.h"

#ifdef POMONA_XGRAMMAR

#include <xgrammar/xgrammar.h>

#include <cstdlib>
#include <cstring>

#include "c/generation.h"

namespace {

using xgrammar::GrammarCompiler, xgrammar::GrammarMatcher;

constexpr int kCompilerThreads = 8;  // XGrammar's default.

template <typename Work>
char* reporting(Work work) try {
  work();
  return nullptr;
} catch (const std::exception& error) {
  return strdup(error.what());
}

char* make_compiler(const char* const* tokens, const size_t* lengths, size_t count, const int32_t* stop_ids,
                    size_t stop_count, int64_t cache_bytes, void** compiler) {
  return reporting([&] {
    std::vector<std::string> vocabulary;
    for (size_t i = 0; i < count; ++i) vocabulary.emplace_back(tokens[i], lengths[i]);
    const xgrammar::TokenizerInfo info(vocabulary, xgrammar::VocabType::RAW, int(count),
                                       std::vector<int32_t>(stop_ids, stop_ids + stop_count));
    *compiler = new GrammarCompiler(info, kCompilerThreads, true, cache_bytes);
  });
}

char* make_matcher(void* compiler, const char* ebnf, void** matcher) {
  return reporting([&] {
    *matcher = new GrammarMatcher(static_cast<GrammarCompiler*>(compiler)->CompileGrammar(std::string(ebnf)));
  });
}

char* fill_mask(void* matcher, int32_t* mask, size_t words) {
  return reporting([&] {
    int64_t size = int64_t(words), stride = 1;
    DLTensor tensor{mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &size, &stride, 0};
    static_cast<GrammarMatcher*>(matcher)->FillNextTokenBitmask(&tensor);
  });
}

char* accept_token(void* matcher, int32_t token, bool* is_accepted) {
  return reporting([&] { *is_accepted = static_cast<GrammarMatcher*>(matcher)->AcceptToken(token); });
}

char* forced_text(void* matcher, char** bytes, size_t* length) {
  return reporting([&] {
    const std::string text = static_cast<GrammarMatcher*>(matcher)->FindJumpForwardString();
    if (!(*bytes = static_cast<char*>(std::malloc(text.size() + 1)))) throw std::bad_alloc();
    *length = text.copy(*bytes, text.size());
  });
}

template <typename T>
void destroy(void* object) {
  delete static_cast<T*>(object);
}

}  // namespace

void pomona_use_xgrammar() {
  const PomonaGrammarLibrary library{
      make_compiler,           make_matcher, fill_mask, accept_token, forced_text, destroy<GrammarMatcher>,
      destroy<GrammarCompiler>};
  pomona_set_grammar_library(&library);
}

#else

void pomona_use_xgrammar() {}

#endif
