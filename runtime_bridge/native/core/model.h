// A loaded .pte, whose methods share one session.
#pragma once

#include <mutex>
#include <vector>

#include "core/process.h"
#include "core/session.h"
#include "core/signature.h"

namespace pomona {

// A model and its forks run the same loaded methods, so together they serve one thread at a time.
class Model {
 public:
  // `compute` overrides the unit that a Core AI file asks for, unless it is empty.
  Model(const std::filesystem::path& path, const std::filesystem::path& sidecar_dir, const std::string& compute);

  std::vector<std::string> methods() const;
  const Session& session() const { return session_; }

  // Null if no partitioner of ours lowered the method.
  const Signature* signature(const std::string& method) const;
  size_t input_count(const std::string& method) const;
  bool is_one_delegate(const std::string& method, const char* backend) const;

  // Checks the inputs, which may have any strides and are only read. The results last until the next call.
  std::vector<Value> run(const std::string& method, std::vector<Value> inputs);

  // Gives every mutated buffer the value that it was exported with.
  void reset();

  // Another model on the same weights, with its own copy of the state.
  std::unique_ptr<Model> fork() const;

  // The lock that a model and its forks share. No other method takes it: a host with several threads holds it over a
  // call and the copying of its results. The wait can be interrupted, and a forked process is refused.
  std::unique_lock<std::timed_mutex> lock() const;

 private:
  struct File;
  struct Method;

  Model(std::shared_ptr<File> file, Session session);
  Method& find(const std::string& name) const;
  std::shared_ptr<Method> load(const std::string& name);

  ForkGuard fork_guard_;
  std::shared_ptr<File> file_;
  Session session_;
  std::map<std::string, std::shared_ptr<Method>> methods_;
};

}  // namespace pomona
