#include "mlx_backend/delegate.h"

#include <mlx/ops.h>

#include <algorithm>
#include <cstring>

#include "mlx_backend/timeline.h"
#include "mlx_backend/tokens/pass.h"

namespace pomona::mlx {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;

std::optional<mx::Dtype> dtype_of(const Tensor& tensor) {
  // clang-format off
  switch (tensor.scalar_type()) {
    case ScalarType::Bool: return mx::bool_;
    case ScalarType::Byte: return mx::uint8;
    case ScalarType::Char: return mx::int8;
    case ScalarType::Short: return mx::int16;
    case ScalarType::Int: return mx::int32;
    case ScalarType::Long: return mx::int64;
    case ScalarType::Half: return mx::float16;
    case ScalarType::BFloat16: return mx::bfloat16;
    case ScalarType::Float: return mx::float32;
    case ScalarType::Double: return mx::float64;
    case ScalarType::ComplexFloat: return mx::complex64;
    default: return std::nullopt;
  }
  // clang-format on
}

// The tensor's axes in the order that its memory has them. Empty if that is the usual order.
std::vector<int> memory_order(const Tensor& tensor) {
  auto order = tensor.dim_order();
  return std::ranges::is_sorted(order) ? std::vector<int>() : std::vector<int>(order.begin(), order.end());
}

// The tensor's memory as an array. Metal uses it where it lies; the CPU build copies it.
mx::array borrowed(const Tensor& tensor, mx::Dtype dtype) {
  mx::Shape shape;
  for (auto axis : tensor.dim_order()) shape.push_back(tensor.size(axis));
  if (tensor.numel() == 0) return copied(nullptr, shape, dtype);
  return mx::array(tensor.mutable_data_ptr(), shape, dtype, [](void*) {});
}

mx::array in_logical_order(const mx::array& stored, const Tensor& tensor) {
  auto order = memory_order(tensor);
  if (order.empty()) return stored;
  std::vector<int> axes(order.size());
  for (size_t i = 0; i < order.size(); ++i) axes.at(order[i]) = int(i);
  return mx::transpose(stored, axes, host_stream());
}

mx::Stream stream_for(const mx::array& value) { return value.dtype() == mx::float64 ? host_stream() : device_stream(); }

mx::array in_memory_order(const mx::array& value, const Tensor& tensor) {
  auto order = memory_order(tensor);
  return order.empty() ? value : mx::transpose(value, order, stream_for(value));
}

mx::array dense(const mx::array& value) { return mx::contiguous(value, false, stream_for(value)); }

Number number_in(const et::EValue& value, const std::string& name) {
  if (value.isInt()) return value.toInt();
  if (value.isDouble()) return value.toDouble();
  if (!value.isBool()) fail("Input '", name, "' has to be a number.");
  return int64_t{value.toBool()};
}

size_t bytes_in(const Program& program) {
  size_t bytes = 0;
  for (const auto& weight : program.weights) bytes += weight.nbytes;
  return bytes;
}

// The ranks compare their files before the weights take time, and none goes on until all have theirs.
auto load_together(const Program& program, const et::NamedDataMap* store, Session& session) {
  if (program.requirements) session.place = group::meet(*program.requirements);
  if (program.requirements && program.requirements->same_inputs && !session.history) session.history = 0;
  auto weights = load_weights(program, store, session.sidecar_dir);
  if (program.requirements) group::gather({});
  return weights;
}

struct State final : Buffer {
  mx::array value;

  explicit State(mx::array value) : value(std::move(value)) {}
  // The two share their memory until one is written: MLX writes in place only what nothing else refers to.
  std::unique_ptr<Buffer> copy() const override { return std::make_unique<State>(value); }
};

}  // namespace

Delegate::Delegate(Bytes payload, const et::NamedDataMap* store, Membership membership)
    : membership_(std::move(membership)),
      checksum_(crc32(payload)),
      program_(decode(payload)),
      weights_(load_together(program_, store, membership_.session())),
      wired_(bytes_in(program_)) {
  for (const auto& weight : program_.weights) reads_.push_back(weight.state.empty() ? "" : "mlx " + weight.state);
  for (const auto& update : program_.updates) writes_.push_back("mlx " + update.state);
  was_strided_.resize(program_.outputs.size());
}

void Delegate::execute(et::Span<et::EValue*> arguments) {
  size_t first_output = program_.inputs.size();
  if (arguments.size() != first_output + program_.outputs.size()) fail("The MLX payload belongs to another call.");
  auto precision = whole_float32();
  Arrays inputs;  // Holding these keeps MLX from computing into ExecuTorch's memory.
  Frame frame = begin(arguments, inputs);
  if (!writes_.empty()) frame.begin_writing = [&] { begin_writing(frame); };
  try {
    run(frame, {arguments.data() + first_output, program_.outputs.size()}, inputs);
  } catch (...) {
    if (frame.submitted) evaluate({*frame.submitted});  // The device may still be reading the inputs.
    throw;
  }
  trim_cache();
}

void Delegate::run(Frame& frame, et::Span<et::EValue*> results, const Arrays& inputs) {
  if (timeline::is_by_step()) {
    timeline::run_by_step(program_.block, frame, checksum_);
  } else {
    program_.block.run(frame);
  }
  if (frame.pass) return finish(frame, {frame.at(program_.outputs.at(0))}, {});
  Arrays outputs;
  for (size_t i = 0; i < program_.outputs.size(); ++i) {
    const mx::array& value = frame.at(program_.outputs[i]);
    et::EValue& output = *results[i];
    if (!output.isTensor() || dtype_of(output.toTensor()) != value.dtype()) fail("Output ", i, " has the wrong type.");
    resize_output(output.toTensor(), {value.shape().data(), value.ndim()});
    mx::array ordered = in_memory_order(value, output.toTensor());
    outputs.push_back(was_strided_[i] ? dense(ordered) : ordered);
  }
  finish(frame, outputs, inputs);
  Arrays strided;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].flags().row_contiguous) continue;
    was_strided_[i] = true;
    strided.push_back(outputs[i] = dense(outputs[i]));
  }
  if (!strided.empty()) evaluate(std::move(strided));
  for (size_t i = 0; i < outputs.size(); ++i) {
    void* target = results[i]->toTensor().mutable_data_ptr();
    if (outputs[i].size()) std::memcpy(target, outputs[i].data<uint8_t>(), outputs[i].nbytes());
  }
}

Frame Delegate::begin(et::Span<et::EValue*> arguments, Arrays& inputs) {
  Session& session = membership_.session();
  session.require_whole();
  Frame frame;
  frame.pass = Pass::take();
  frame.arrays.resize(program_.arrays);
  frame.scalars.resize(program_.symbols);
  if (program_.requirements)
    frame.collectives = group::Sequence(program_.requirements->fingerprint + calls_++ + session.history.value_or(0));
  for (size_t i = 0; i < program_.inputs.size(); ++i) {
    const Input& input = program_.inputs[i];
    const et::EValue& given = *arguments[i];
    if (!input.dtype) {
      frame.scalars[input.index] = number_in(given, input.name);
    } else if (given.isTensor() && dtype_of(given.toTensor()) == input.dtype &&
               size_t(given.toTensor().dim()) == input.rank) {
      inputs.push_back(borrowed(given.toTensor(), *input.dtype));
      mx::array stored = frame.pass ? frame.pass->input(frame, input.name, inputs.back()) : inputs.back();
      frame.arrays[input.index] = in_logical_order(stored, given.toTensor());
    } else {
      fail("Input '", input.name, "' has to be a tensor of ", *input.dtype, " with ", input.rank, " dimensions.");
    }
  }
  for (size_t i = 0; i < weights_.size(); ++i) {
    auto* state = reads_[i].empty() ? nullptr : static_cast<State*>(session.buffer(reads_[i]).get());
    // Another delegate may have let the state grow only as far as it needed.
    for (size_t axis = 0; state && axis < weights_[i]->ndim(); ++axis) {
      state->value = grow(stream_for(state->value), state->value, axis, weights_[i]->shape(axis));
    }
    frame.arrays[program_.weights[i].index] = state ? state->value : *weights_[i];
  }
  return frame;
}

// MLX writes in place only into a buffer that nothing refers to, so the checks have to pass first.
void Delegate::begin_writing(Frame& frame) {
  if (!frame.checks.empty() && !frame.pass) frame.settle({});
  Session& session = membership_.session();
  session.begin_write();
  for (const auto& name : writes_) session.buffer(name).reset();
}

void Delegate::finish(Frame& frame, const Arrays& outputs, const Arrays& inputs) {
  Arrays updated;
  for (const auto& update : program_.updates) updated.push_back(frame.at(update.index));
  frame.arrays.clear();
  if (frame.begin_writing) begin_writing(frame);
  if (frame.pass) {
    frame.pass->queue(frame, outputs[0], updated);
  } else {
    Arrays wanted = outputs;
    wanted.insert(wanted.end(), updated.begin(), updated.end());
    if (frame.collectives.last()) wanted.push_back(*frame.collectives.last());
    frame.settle(std::move(wanted));
  }
  if (updated.empty()) return;

  Session& session = membership_.session();
  for (size_t i = 0; i < updated.size(); ++i) {
    mx::array& value = updated[i];
    auto shares_memory = [&](const mx::array& input) { return input.data_shared_ptr() == value.data_shared_ptr(); };
    bool is_borrowed = value.size() && std::ranges::any_of(inputs, shares_memory);
    if (is_borrowed) {
      evaluate({value = dense(value)});
      value = copied(value.data<uint8_t>(), value.shape(), value.dtype());
    }
    session.buffer(writes_[i]) = std::make_unique<State>(value);
  }
  session.end_write(true);
}

}  // namespace pomona::mlx
