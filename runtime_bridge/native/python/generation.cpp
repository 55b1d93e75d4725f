#include "python/generation.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/model.h"
#include "generation/json.h"
#include "python/values.h"

namespace pomona::python {
namespace {

using namespace generation;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;
using Audio = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Rgb = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

// A host's handle, which streams outlive.
struct HeldImage {
  std::shared_ptr<const Image> image;
};

// A Python object, which any thread may call and drop.
class Host {
 public:
  explicit Host(nb::object object) : object_(std::move(object)) {}

  ~Host() {
    nb::gil_scoped_acquire gil;
    object_.reset();
  }

  // `work` gets the object, and has the GIL.
  template <typename Work>
  auto with(Work work) const {
    nb::gil_scoped_acquire gil;
    try {
      return work(object_);
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("pomona.errors").attr("PomonaError"))) throw;
      fail(nb::str(error.value()).c_str());
    }
  }

  template <typename Result, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
    return with([&](nb::handle object) { return nb::cast<Result>(object.attr(method)(arguments...)); });
  }

 private:
  nb::object object_;
};

// An xgrammar.GrammarMatcher.
class PythonMatcher final : public Matcher {
 public:
  explicit PythonMatcher(nb::object matcher) : matcher_(std::move(matcher)) {}

  void fill_mask(std::span<int32_t> mask) override {
    matcher_.with([&](nb::handle matcher) {
      nb::ndarray<nb::numpy, int32_t> words(mask.data(), {mask.size()});
      matcher.attr("fill_next_token_bitmask")(words.cast(nb::rv_policy::reference));
    });
  }
  bool accept(Token token) override { return matcher_.call<bool>("accept_token", token); }
  std::string forced_text() override { return matcher_.call<std::string>("find_jump_forward_string"); }

 private:
  Host matcher_;
};

// A function from a grammar to its matcher.
class PythonCompiler final : public GrammarCompiler {
 public:
  explicit PythonCompiler(nb::object compile) : compile_(std::move(compile)) {}

  std::unique_ptr<Matcher> matcher(const std::string& ebnf) const override {
    return compile_.with([&](nb::handle compile) { return std::make_unique<PythonMatcher>(compile(ebnf)); });
  }

 private:
  Host compile_;
};

// The `TextCodec` of tasks/text.py.
class PythonTokenizer final : public Tokenizer {
 public:
  explicit PythonTokenizer(nb::object codec) : codec_(std::move(codec)) {}

  Tokens encode(const std::string& text, bool adds_special_tokens) const override {
    return codec_.call<Tokens>("encode", text, adds_special_tokens);
  }
  std::string decode(TokenSpan tokens) const override {
    return codec_.call<std::string>("decode", Tokens(tokens.begin(), tokens.end()));
  }
  std::string render(const std::string& variables) const override {
    return codec_.call<std::string>("render", variables);
  }

  std::unique_ptr<GrammarCompiler> grammar_compiler(const std::vector<std::string>& vocabulary,
                                                    TokenSpan stop_ids) const override {
    return codec_.with([&](nb::handle codec) {
      nb::list tokens;
      for (const std::string& each : vocabulary) tokens.append(nb::bytes(each.data(), each.size()));
      const Tokens stops(stop_ids.begin(), stop_ids.end());
      return std::make_unique<PythonCompiler>(codec.attr("grammar_compiler")(tokens, stops, kGrammarCacheBytes));
    });
  }

 private:
  Host codec_;
};

void make_engine(Engine* self, Model& model, std::string name, nb::object tokenizer, std::optional<size_t> context) {
  auto own = tokenizer.is_none() ? nullptr : std::make_shared<PythonTokenizer>(std::move(tokenizer));
  nb::gil_scoped_release unlocked;
  new (self) Engine(model, std::move(name), std::move(own), context);
}

Samples samples_of(const Audio& audio) { return {audio.data(), audio.data() + audio.size()}; }

void open_stream(Stream* self, const Engine& engine, nb::handle prompt, const std::string& options, const Engine* draft,
                 const std::vector<HeldImage>& images) {
  Options read = json::read_options(options);
  for (const HeldImage& each : images) read.images.push_back(each.image);
  read.draft = draft;
  Prompt given = nb::isinstance<nb::str>(prompt) ? json::read_prompt(nb::cast<std::string>(prompt))
                                                 : Prompt(samples_of(nb::cast<Audio>(prompt)));
  nb::gil_scoped_release unlocked;
  new (self) Stream(engine, std::move(given), std::move(read));
}

HeldImage processed_image(const Engine& engine, std::string text, nb::list inputs, std::vector<int64_t> offsets) {
  return {std::make_shared<Image>(engine, std::move(text), values_of(inputs), std::move(offsets))};
}

HeldImage image_of_pixels(const Engine& engine, const Rgb& rgb) {
  return {Image::of(engine, {rgb.data(), rgb.shape(1), rgb.shape(0), 3, 3 * rgb.shape(1)})};
}

void open_transcriber(Transcriber* self, const Engine& engine, const Audio& audio, const std::string& options) {
  new (self) Transcriber(engine, samples_of(audio), json::read_language(options));
}

nb::object embed_texts(const Engine& engine, const std::string& texts, const std::string& options) {
  Embeddings found = [&] {
    nb::gil_scoped_release unlocked;
    return embed(engine, json::read_texts(texts), json::read_embedding_options(options));
  }();
  return nb::ndarray<nb::numpy, float>(found.values.data(), {found.values.size() / found.width, found.width})
      .cast(nb::rv_policy::copy);
}

// Steps and results are JSON.
template <typename Source>
nb::class_<Source> bind_source(nb::module_ module, const char* name) {
  auto next = [](Source& self) {
    auto step = self.next();
    return step ? std::optional(json::write(*step)) : std::nullopt;
  };
  return nb::class_<Source>(module, name)
      .def("next", next, Unlocked())
      .def("cancel", &Source::cancel)
      .def("result", [](const Source& self) { return json::write(self.result()); });
}

}  // namespace

void bind_generation(nb::module_ module) {
  using KeepsFirstArgument = nb::keep_alive<1, 2>;
  nb::class_<Engine>(module, "Engine")
      .def("__init__", make_engine, nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), KeepsFirstArgument())
      .def("fork", &Engine::fork, nb::keep_alive<0, 1>())
      .def_prop_ro("has_chat_template", &Engine::has_chat_template)
      .def_prop_ro("takes_audio", [](const Engine& self) { return self.speech() != nullptr; })
      .def("sampling_rate", [](const Engine& self) { return require_speech(self).sampling_rate; })
      .def("require_chat_template", &Engine::require_chat_template)
      .def("require_vision", [](const Engine& self) { require_vision(self); })
      .def("processed_image", processed_image)
      .def("image_of_pixels", image_of_pixels, Unlocked())
      .def("embed", embed_texts);
  nb::class_<HeldImage>(module, "Image").def("__eq__", [](const HeldImage& self, const HeldImage& other) {
    return *self.image == *other.image;
  });
  bind_source<Stream>(module, "Stream")
      .def("__init__", open_stream, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg() = std::vector<HeldImage>(), KeepsFirstArgument(), nb::keep_alive<1, 5>());
  bind_source<Transcriber>(module, "Transcriber").def("__init__", open_transcriber, KeepsFirstArgument());
}

}  // namespace pomona::python
