#include "mlx_backend/ops/fusion.h"

#include <mlx/compile.h>

#include <algorithm>
#include <unordered_map>

#include "mlx_backend/recording.h"

namespace pomona::mlx {
namespace {

// Broadcasting asks only which sizes are 1, and which are equal along an axis. So 1 stands for itself, and the other
// sizes along an axis get the labels 2, 3 and so on.
class Labels {
 public:
  mx::Shape of(mx::Shape shape) {
    sizes_.resize(std::max(sizes_.size(), shape.size()), {1});
    for (size_t back = 0; back < shape.size(); ++back) {
      int& size = shape[shape.size() - 1 - back];
      size_t place = std::ranges::find(sizes_[back], size) - sizes_[back].begin();
      if (place == sizes_[back].size()) sizes_[back].push_back(size);
      size = int(place) + 1;
    }
    return shape;
  }

  mx::Shape sizes(mx::Shape labels) const {
    for (size_t back = 0; back < labels.size(); ++back) {
      int& label = labels[labels.size() - 1 - back];
      label = sizes_.at(back).at(label - 1);
    }
    return labels;
  }

 private:
  std::vector<mx::Shape> sizes_;  // For each axis, from the last.
};

}  // namespace

Arrays FusedChain::operator()(const Arrays& inputs) {
  if (std::ranges::any_of(inputs, [](const mx::array& x) { return x.size() == 0; })) return steps_(inputs);
  if (recording::is_running()) recording::note_fused(steps_(inputs), inputs);

  Labels labels;
  std::vector<int> key;
  for (const auto& x : inputs) {
    key.push_back(-int(x.dtype().val()));
    for (int label : labels.of(x.shape())) key.push_back(label);
  }
  auto tape = tapes_.find(key);
  if (tape == tapes_.end()) {
    Arrays examples;
    for (const auto& x : inputs) examples.emplace_back(labels.of(x.shape()), x.dtype(), nullptr, Arrays());
    tape = tapes_.emplace(std::move(key), compile(examples)).first;
  }

  Arrays made = inputs;
  auto picked = [&](const std::vector<size_t>& numbers) {
    Arrays arrays;
    for (size_t number : numbers) arrays.push_back(made[number]);
    return arrays;
  };
  for (const auto& [primitive, sources, examples] : tape->second.nodes) {
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    for (const auto& example : examples) {
      shapes.push_back(labels.sizes(example.shape()));
      dtypes.push_back(example.dtype());
    }
    Arrays results =
        primitive ? mx::array::make_arrays(std::move(shapes), dtypes, primitive, picked(sources)) : examples;
    made.insert(made.end(), results.begin(), results.end());
  }
  return picked(tape->second.outputs);
}

FusedChain::Tape FusedChain::compile(const Arrays& examples) const {
  recording::note_trace();
  // The compiled function ends with this statement, on this thread, and takes MLX's cache entry with it.
  Arrays outputs = mx::compile(steps_)(examples);

  Tape tape;
  std::unordered_map<uintptr_t, size_t> numbers;
  for (const auto& example : examples) numbers.emplace(example.id(), numbers.size());
  std::function<size_t(const mx::array&)> number_of = [&](const mx::array& x) {
    if (!numbers.contains(x.id())) {
      Node node{x.primitive_ptr(), {}, x.outputs()};
      for (const auto& input : x.inputs()) node.inputs.push_back(number_of(input));
      for (const auto& result : node.results) numbers.emplace(result.id(), numbers.size());
      tape.nodes.push_back(std::move(node));
    }
    return numbers.at(x.id());
  };
  for (const auto& output : outputs) tape.outputs.push_back(number_of(output));
  return tape;
}

}  // namespace pomona::mlx
