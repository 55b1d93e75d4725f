// A loaded .pte, whose methods share one session.
#pragma once

#include <span>
#include <vector>

#include "core/process.h"
#include "core/session.h"

namespace pomona {

// A model and its forks run the same loaded methods, so together they serve one thread at a time.
class Model {
 public:
  // `data` are the .ptd files of the constants that ExecuTorch holds.
  Model(const std::filesystem::path& path, const std::vector<std::filesystem::path>& data,
        const std::filesystem::path& sidecar_dir);

  std::vector<std::string> methods() const;
  const Session& session() const { return session_; }

  // For each input, the order in which the method wants its axes in memory. Empty for all but tensors.
  const std::vector<std::vector<uint8_t>>& dim_orders(const std::string& method) const;

  // The caller has checked `inputs` against the method's signature. The results last until the next call.
  std::vector<et::EValue> run(const std::string& method, std::span<const et::EValue> inputs);

  // Gives every mutated buffer the value that it was exported with.
  void reset();

  // Another model on the same weights, with its own copy of the state.
  std::unique_ptr<Model> fork() const;

  void require_own_process() const { birthplace_.require("this model"); }

 private:
  struct File;
  struct Method;

  Model(std::shared_ptr<File> file, Session session);
  std::shared_ptr<Method> load(const std::string& name);

  Birthplace birthplace_;
  std::shared_ptr<File> file_;
  Session session_;
  std::map<std::string, std::shared_ptr<Method>> methods_;
};

}  // namespace pomona
