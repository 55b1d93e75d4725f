// Runs the requests that test_engine.py lists on standard input, each from several threads at once and once cancelled
// from another thread. It prints each result as a line of JSON, after the request's number.

#include <executorch/runtime/platform/runtime.h>
#include <pthread.h>

#include <iostream>
#include <list>
#include <nlohmann/json.hpp>
#include <thread>

#include "core/error.h"
#include "core/kernels.h"
#include "core/model.h"
#include "generation/json.h"
#include "mlx_backend/backend.h"

using namespace pomona::generation;
using Json = nlohmann::json;

// std::timed_mutex calls this. GCC 12's thread sanitizer does not intercept it, and so would miss such locks.
extern "C" int pthread_mutex_clocklock(pthread_mutex_t* mutex, clockid_t, const timespec*) {
  return pthread_mutex_lock(mutex);
}

// Gives back what Python's tokenizer and template gave for the same arguments, while it ran the same requests.
class RecordedTokenizer final : public Tokenizer {
 public:
  explicit RecordedTokenizer(const Json& calls) {
    for (const Json& call : calls) results_[call[0]] = call[1];
  }
  Tokens encode(const std::string& text, bool adds) const override { return find({"encode", text, adds}); }
  std::string decode(TokenSpan ids) const override { return find({"decode", Tokens(ids.begin(), ids.end())}); }
  std::string render(const std::string& variables) const override { return find({"render", variables}); }
  std::unique_ptr<GrammarCompiler> grammar_compiler(const std::vector<std::string>&, TokenSpan) const override {
    pomona::fail("No request here has a grammar.");
  }

 private:
  const Json& find(Json::initializer_list_t call) const { return results_.at(Json::array(call)); }
  std::map<Json, Json> results_;
};

template <typename Source>
std::string drained(Source&& source, bool is_cancelled) {
  std::thread canceller([&] { is_cancelled ? source.cancel() : void(); });
  struct Joiner {
    std::thread& thread;
    ~Joiner() { thread.join(); }
  } joiner{canceller};
  while (source.next()) continue;
  return is_cancelled ? "" : json::write(source.result());
}

std::string run(const Engine& engine, const Json& request, bool is_cancelled) try {
  const std::string task = request["task"], given = request["input"], settings = request["options"];
  if (task == "embed") return Json{{"values", embed(engine, json::read_texts(given)).values}}.dump();
  if (task == "transcribe") return drained(Transcriber(engine, Json::parse(given)), is_cancelled);
  Options options = json::read_options(settings);
  if (request["drafts"]) options.draft = &engine;
  return drained(Stream(engine, json::read_prompt(given), options), is_cancelled);
} catch (const pomona::Error& error) {
  return Json{{"error", error.what()}}.dump();
}

int main() {
  executorch::runtime::runtime_init();
  pomona::capture_log();
  pomona::register_kernels();
  if (pomona::mlx::register_backend() != executorch::runtime::Error::Ok) return 1;
  const Json file = Json::parse(std::cin);
  const std::filesystem::path path = file["path"].get<std::string>();
  pomona::Model model(path, path.parent_path(), "");
  const Engine engine(model, path, std::make_shared<RecordedTokenizer>(file["calls"]));
  std::mutex printing;
  std::list<std::thread> threads;
  for (int number = 0; number < 3; ++number) {
    threads.emplace_back([&, number, own = number == 1 ? engine.fork() : engine] {
      for (size_t i = 0; i < file["requests"].size(); ++i) {
        if (number == 2) run(own, file["requests"][i], true);
        const std::string result = run(own, file["requests"][i], false);
        std::lock_guard lock(printing);
        std::cout << i << " " << result << std::endl;
      }
    });
  }
  for (auto& thread : threads) thread.join();
}
