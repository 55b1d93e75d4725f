#include "stock_module.h"

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>

bool run_twice_in_module(const char* path, int64_t* ids, float* result) {
  executorch::extension::Module module(path);
  auto input = executorch::extension::from_blob(ids, {2}, executorch::aten::ScalarType::Long);
  if (!module.forward(input).ok()) return false;
  auto outputs = module.forward(input);
  if (outputs.ok()) std::copy_n(outputs->at(0).toTensor().const_data_ptr<float>(), 3, result);
  return outputs.ok();
}
