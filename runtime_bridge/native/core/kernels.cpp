#include "core/kernels.h"

#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <random>
#include <vector>

#include "core/error.h"
#include "core/session.h"

namespace pomona {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using Arguments = et::Span<et::EValue*>;

std::mutex keys_lock;

std::mt19937_64& keys() {
  static std::mt19937_64 generator{std::random_device()()};
  return generator;
}

uint64_t next_key() {
  std::lock_guard guard(keys_lock);
  return keys()();
}

void uniform(const et::EValue& size, executorch::aten::Tensor& out) {
  if (!size.isIntList() || out.scalar_type() != ScalarType::Float) fail("pomona::rand takes sizes, and gives float32.");
  auto sizes = size.toIntList();
  std::vector<SizesType> shape(sizes.begin(), sizes.end());
  resize_output(out, {shape.data(), shape.size()});
  std::mt19937_64 bits(draw_key());
  std::generate_n(out.mutable_data_ptr<float>(), out.numel(), [&] { return float(bits() >> 40) * 0x1p-24f; });
}

void as_complex(const et::EValue& given, executorch::aten::Tensor& out) {
  if (!given.isTensor() || given.toTensor().dim() == 0) fail("pomona::as_complex takes pairs of numbers.");
  const auto& pairs = given.toTensor();
  resize_output(out, pairs.sizes().slice(0, pairs.dim() - 1));
  if (out.nbytes() != pairs.nbytes() || !std::ranges::is_sorted(pairs.dim_order())) {
    fail("pomona::as_complex takes row-major pairs of numbers.");
  }
  if (out.nbytes()) std::memcpy(out.mutable_data_ptr(), pairs.const_data_ptr(), out.nbytes());
}

template <auto compute>
void kernel(et::KernelRuntimeContext& context, Arguments arguments) {
  try {
    if (arguments.size() < 2 || !arguments[1]->isTensor()) fail("A kernel of pomona's has the wrong arguments.");
    compute(*arguments[0], arguments[1]->toTensor());
  } catch (...) {
    context.fail(report_exception());
  }
}

void check(et::KernelRuntimeContext& context, Arguments arguments) {
  try {
    if (arguments.size() < 2 || !arguments[0]->isTensor() || !arguments[1]->isString()) {
      fail("pomona::check takes a tensor and a message.");
    }
    const auto& holds = arguments[0]->toTensor();
    if (holds.scalar_type() != ScalarType::Bool || holds.numel() != 1) fail("pomona::check takes one bool.");
    if (!*holds.const_data_ptr<uint8_t>()) fail("An assertion of the model failed: ", arguments[1]->toString());
  } catch (...) {
    context.fail(report_exception());
  }
}

}  // namespace

uint64_t (*draw_key)() = next_key;

void seed(uint64_t value) {
  std::lock_guard guard(keys_lock);
  keys().seed(value);
}

void register_kernels() {
  static const et::Kernel kernels[] = {et::Kernel("pomona::rand.out", kernel<uniform>),
                                       et::Kernel("pomona::as_complex.out", kernel<as_complex>),
                                       et::Kernel("pomona::check.out", check)};
  static const et::Error error = et::register_kernels(kernels);
  if (error != et::Error::Ok) fail("ExecuTorch did not accept pomona's kernels.");
}

}  // namespace pomona
