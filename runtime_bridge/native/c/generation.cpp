#include "c/generation.h"

#include <cstring>
#include <mutex>

#include "c/handles.h"
#include "generation/json.h"

using namespace pomona;
using namespace pomona::generation;

struct PomonaEngine {
  Engine engine;
};

struct PomonaImage {
  std::shared_ptr<const Image> image;
};

struct PomonaStream {
  std::variant<std::unique_ptr<Stream>, std::unique_ptr<Transcriber>> source;
};

namespace {

template <typename T>
using Allocated = std::unique_ptr<T, decltype(&std::free)>;

void check(char* message) {
  if (const Allocated<char> error(message, std::free); error) fail(error.get());
}

// Calls a function whose last two arguments get an allocated array and its length.
template <typename Result, typename Function, typename... Arguments>
Result call(Function function, Arguments... arguments) {
  typename Result::value_type* items = nullptr;
  size_t count = 0;
  char* error = function(arguments..., &items, &count);
  Allocated<void> owner(items, std::free);
  check(error);
  return Result(items, items + count);
}

std::mutex grammar_library_mutex;
std::optional<PomonaGrammarLibrary> grammar_library;

class HostMatcher final : public Matcher {
 public:
  HostMatcher(const PomonaGrammarLibrary& library, void* compiler, const std::string& ebnf) : library_(library) {
    check(library_.make_matcher(compiler, ebnf.c_str(), &matcher_));
  }
  ~HostMatcher() override { library_.free_matcher(matcher_); }

  void fill_mask(std::span<int32_t> mask) override { check(library_.fill_mask(matcher_, mask.data(), mask.size())); }
  std::string forced_text() override { return call<std::string>(library_.forced_text, matcher_); }
  bool accept(Token token) override {
    bool is_accepted = false;
    check(library_.accept(matcher_, int32_t(token), &is_accepted));
    return is_accepted;
  }

 private:
  const PomonaGrammarLibrary& library_;
  void* matcher_ = nullptr;
};

class HostCompiler final : public GrammarCompiler {
 public:
  HostCompiler(const PomonaGrammarLibrary& library, const std::vector<std::string>& vocabulary, TokenSpan stop_ids)
      : library_(library) {
    std::vector<const char*> tokens;
    std::vector<size_t> lengths;
    for (const std::string& each : vocabulary) tokens.push_back(each.data()), lengths.push_back(each.size());
    const std::vector<int32_t> stops(stop_ids.begin(), stop_ids.end());
    check(library_.make_compiler(tokens.data(), lengths.data(), tokens.size(), stops.data(), stops.size(),
                                 kGrammarCacheBytes, &compiler_));
  }
  ~HostCompiler() override { library_.free_compiler(compiler_); }

  std::unique_ptr<Matcher> matcher(const std::string& ebnf) const override {
    return std::make_unique<HostMatcher>(library_, compiler_, ebnf);
  }

 private:
  PomonaGrammarLibrary library_;
  void* compiler_ = nullptr;
};

class HostTokenizer final : public Tokenizer {
 public:
  explicit HostTokenizer(const PomonaTokenizer& table) : table_(table) {}
  ~HostTokenizer() override { table_.release(table_.context); }

  Tokens encode(const std::string& text, bool adds_special_tokens) const override {
    return call<Tokens>(table_.encode, table_.context, text.data(), text.size(), adds_special_tokens);
  }
  std::string decode(TokenSpan tokens) const override {
    return call<std::string>(table_.decode, table_.context, tokens.data(), tokens.size());
  }
  std::string render(const std::string& variables) const override {
    return call<std::string>(table_.render, table_.context, variables.c_str());
  }

  std::unique_ptr<GrammarCompiler> grammar_compiler(const std::vector<std::string>& vocabulary,
                                                    TokenSpan stop_ids) const override {
    std::lock_guard lock(grammar_library_mutex);
    if (!grammar_library) fail("A schema, a regex or tools need xgrammar, and this app was built without it.");
    return std::make_unique<HostCompiler>(*grammar_library, vocabulary, stop_ids);
  }

 private:
  PomonaTokenizer table_;
};

char* copy_of(const std::optional<std::string>& json) { return json ? strdup(json->c_str()) : nullptr; }

}  // namespace

void pomona_set_grammar_library(const PomonaGrammarLibrary* library) {
  std::lock_guard lock(grammar_library_mutex);
  grammar_library = *library;
}

char* pomona_stored_tokenizer(const PomonaModel* self, char** json) {
  return reporting([&] { *json = copy_of(StoredTokenizer::json_of(*self->model)); });
}

char* pomona_engine_create(PomonaModel* self, const char* name, const PomonaTokenizer* table, PomonaEngine** created) {
  return reporting([&] {
    *created = new PomonaEngine{Engine(*self->model, name, table ? std::make_shared<HostTokenizer>(*table) : nullptr)};
  });
}

char* pomona_engine_fork(const PomonaEngine* self, PomonaEngine** forked) {
  return reporting([&] { *forked = new PomonaEngine{self->engine.fork()}; });
}

void pomona_engine_free(PomonaEngine* self) { delete self; }

char* pomona_engine_describe(const PomonaEngine* self, char** description) {
  return reporting([&] { *description = copy_of(json::write(self->engine)); });
}

char* pomona_generate(PomonaEngine* self, const char* prompt, const float* samples, size_t count, const char* options,
                      PomonaEngine* draft, PomonaStream** opened) {
  return reporting([&] {
    Options read = json::read_options(options);
    read.draft = draft ? &draft->engine : nullptr;
    Prompt given = prompt ? json::read_prompt(prompt) : Samples(samples, samples + count);
    *opened = new PomonaStream{std::make_unique<Stream>(self->engine, std::move(given), std::move(read))};
  });
}

char* pomona_generate_with_images(PomonaEngine* self, const char* prompt, PomonaImage* const* images, size_t count,
                                  const char* options, PomonaEngine* draft, PomonaStream** opened) {
  return reporting([&] {
    Options read = json::read_options(options);
    read.draft = draft ? &draft->engine : nullptr;
    for (const PomonaImage* each : std::span(images, count)) read.images.push_back(each->image);
    *opened = new PomonaStream{std::make_unique<Stream>(self->engine, json::read_prompt(prompt), std::move(read))};
  });
}

char* pomona_image_create(const PomonaEngine* self, const uint8_t* pixels, size_t width, size_t height,
                          size_t bytes_per_pixel, size_t bytes_per_row, PomonaImage** created) {
  return reporting([&] {
    *created = new PomonaImage{Image::of(self->engine, {pixels, width, height, bytes_per_pixel, bytes_per_row})};
  });
}

void pomona_image_free(PomonaImage* self) { delete self; }

char* pomona_transcribe(PomonaEngine* self, const float* samples, size_t count, const char* options,
                        PomonaStream** opened) {
  return reporting([&] {
    auto language = json::read_language(options);
    *opened =
        new PomonaStream{std::make_unique<Transcriber>(self->engine, Samples(samples, samples + count), language)};
  });
}

char* pomona_stream_next(PomonaStream* self, char** step) {
  auto next = [](auto& source) {
    auto made = source->next();
    return made ? copy_of(json::write(*made)) : nullptr;
  };
  return reporting([&] { *step = std::visit(next, self->source); });
}

char* pomona_stream_result(const PomonaStream* self, char** result) {
  auto write = [](const auto& source) { return copy_of(json::write(source->result())); };
  return reporting([&] { *result = std::visit(write, self->source); });
}

void pomona_stream_cancel(PomonaStream* self) {
  std::visit([](auto& source) { source->cancel(); }, self->source);
}

void pomona_stream_free(PomonaStream* self) { delete self; }

char* pomona_embed(PomonaEngine* self, const char* texts, const char* options, float** embeddings, size_t* width) {
  return reporting([&] {
    const Embeddings found = embed(self->engine, json::read_texts(texts), json::read_embedding_options(options));
    *width = found.width;
    *embeddings = static_cast<float*>(std::malloc(std::max<size_t>(found.values.size(), 1) * sizeof(float)));
    if (!*embeddings) throw std::bad_alloc();
    std::ranges::copy(found.values, *embeddings);
  });
}
