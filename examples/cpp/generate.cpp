// Continues token ids with a language model on the MLX backend, with no Python in the process.
//
//   generate chat.pte 20 504 3575 282

#include <executorch/runtime/platform/runtime.h>

#include <iostream>

#include "core/kernels.h"
#include "core/model.h"
#include "generation/stream.h"
#include "mlx_backend/backend.h"

using namespace pomona::generation;

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("Usage: generate MODEL.pte MAX_TOKENS TOKEN...");
  executorch::runtime::runtime_init();
  pomona::register_kernels();
  if (pomona::mlx::register_backend() != executorch::runtime::Error::Ok) return 1;

  const std::filesystem::path path = std::filesystem::absolute(argv[1]);
  pomona::Model model(path, path.parent_path(), "");
  Options options;
  options.max_tokens = std::stoi(argv[2]);
  Tokens prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(std::stoi(argv[i]));

  Stream stream(Engine(model, argv[1]), prompt, options);
  while (auto step = stream.next()) std::cout << step->token << std::endl;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
