// Runs a .pte with one float32 input on the MLX backend, with no Python in the process.
//
//   run_model model.pte [weights.ptd]

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <iostream>

#include "mlx_backend/backend.h"

using executorch::extension::Module;
using executorch::runtime::Error;

int main(int argc, char** argv) {
  if (argc < 2 || pomona::mlx::register_backend() != Error::Ok) {
    std::cerr << "Usage: run_model MODEL.pte [WEIGHTS.ptd]\n";
    return 2;
  }
  Module model(argv[1], std::vector<std::string>(argv + 2, argv + argc));
  auto meta = model.method_meta("forward");
  if (!meta.ok() || !meta->input_tensor_meta(0).ok()) {
    std::cerr << argv[1] << " has no method 'forward' that takes a tensor.\n";
    return 2;
  }
  auto sizes = meta->input_tensor_meta(0)->sizes();
  auto outputs = model.forward(executorch::extension::ones({sizes.begin(), sizes.end()}));
  if (!outputs.ok()) return 1;  // ExecuTorch has logged why.
  const auto& output = outputs->at(0).toTensor();
  for (ssize_t i = 0; i < output.numel(); ++i) std::cout << output.const_data_ptr<float>()[i] << "\n";
}
