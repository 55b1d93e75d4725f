// The steps that are no function of arrays with one result: scalars, checks, control flow, draws, collectives.

#include <mlx/fast.h>
#include <mlx/ops.h>
#include <mlx/random.h>

#include <memory>
#include <span>
#include <utility>

#include "core/kernels.h"
#include "mlx_backend/backend.h"
#include "mlx_backend/decoder.h"
#include "mlx_backend/ops/fusion.h"
#include "mlx_backend/ops/immediate.h"
#include "mlx_backend/recording.h"

namespace pomona::mlx {
namespace {

// `message` with `value` in place of its "{}".
std::string filled(std::string message, int64_t value) {
  size_t place = message.find("{}");
  return place == std::string::npos ? message : message.replace(place, 2, std::to_string(value));
}

// The elements of `values`, evaluated and in order. An input is read where it lies.
mx::array readable(mx::array values, mx::Dtype dtype) {
  values = mx::astype(values, dtype, host_stream());
  complete_if_trivial(values);
  if (values.is_available() && values.flags().row_contiguous) return values;
  values = mx::contiguous(values, false, host_stream());
  evaluate({values});
  return values;
}

Number read_number(const mx::array& value) {
  if (value.size() != 1) fail("A tensor of ", value.size(), " elements cannot be read as a number.");
  if (value.dtype() == mx::bool_) return int64_t{*readable(value, mx::bool_).data<bool>()};
  if (mx::issubdtype(value.dtype(), mx::floating)) return *readable(value, mx::float64).data<double>();
  return *readable(value, mx::int64).data<int64_t>();
}

void store(Frame& frame, const std::vector<size_t>& registers, Arrays values) {
  if (registers.size() != values.size()) fail("The MLX payload is damaged: a block has the wrong number of values.");
  for (size_t i = 0; i < registers.size(); ++i) frame.arrays[registers[i]] = std::move(values[i]);
}

// A nested block, stored as [steps, yielded registers].
struct Body {
  Block block;
  Operand<Arrays> yields;

  Body(Decoder& decoder, const Json& data)
      : block(decoder.block(data.at(0))), yields(decoder.operand<Arrays>(data.at(1))) {}

  Arrays run(Frame& frame) const {
    block.run(frame);
    return yields(frame);
  }
};

Step let(Decoder& d, const Instruction& step) {
  return [symbol = d.symbol(step.arguments.at(0)), value = d.number(step.arguments.at(1))](Frame& frame) {
    frame.scalars[symbol] = value(frame);
  };
}

Step size(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [symbol = d.symbol(a.at(0)), x = d.array(a.at(1)), axis = a.at(2).get<int>()](Frame& frame) {
    frame.scalars[symbol] = int64_t{frame.at(x).shape(axis)};
  };
}

Step item(Decoder& d, const Instruction& step) {
  return [symbol = d.symbol(step.arguments.at(0)), x = d.array(step.arguments.at(1))](Frame& frame) {
    frame.scalars[symbol] = read_number(frame.at(x));
  };
}

// How many slots of an axis some indices reach. One that counts from the end needs them all.
Step reach(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [symbol = d.symbol(a.at(0)), x = d.array(a.at(1)), slots = a.at(2).get<int64_t>()](Frame& frame) {
    const mx::array indices = readable(frame.at(x), mx::int64);
    int64_t reached = 0;
    for (int64_t index : std::span(indices.data<int64_t>(), indices.size())) {
      reached = std::max(reached, index < 0 || index >= slots ? slots : index + 1);
    }
    frame.scalars[symbol] = reached;
  };
}

Step require(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [holds = d.number(a.at(0)), shown = d.number(a.at(1)), message = a.at(2).get<std::string>()](Frame& frame) {
    if (real(holds(frame)) == 0) fail(filled(message, integer(shown(frame))));
  };
}

Step check(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [x = d.array(a.at(0)), message = a.at(1).get<std::string>(), stream = step.stream](Frame& frame) {
    frame.checks.push_back({mx::any(frame.at(x), stream), &message});
  };
}

// Checks indices that the host already has, so that nothing needs to be clamped.
Step check_indices(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [x = d.array(a.at(0)), low = d.number(a.at(1)), high = d.number(a.at(2)),
          message = a.at(3).get<std::string>()](Frame& frame) {
    int64_t first = integer(low(frame)), end = integer(high(frame));
    const auto& chosen = frame.chosen;
    if (chosen && chosen->token.id() == frame.at(x).id() && first <= 0 && chosen->vocabulary <= end) return;
    mx::array indices = readable(frame.at(x), mx::int64);
    for (size_t i = 0; i < indices.size(); ++i) {
      int64_t index = indices.data<int64_t>()[i];
      if (index < first || index >= end) fail(filled(filled(message, index), end));
    }
  };
}

// Lets the device begin while the host builds the rest. It drops the registers of the state that has been read.
Step start(Decoder& d, const Instruction& step) {
  if (!works_like_metal(step.stream)) return [](Frame&) {};
  return [x = d.array(step.arguments.at(0)), spent = d.arrays(step.arguments.at(1))](Frame& frame) {
    if (frame.begin_writing) std::exchange(frame.begin_writing, nullptr)();
    for (size_t index : spent) frame.arrays[index].reset();
    submit({frame.submitted.emplace(frame.at(x))});
  };
}

Step cond(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [test = d.number(a.at(0)), then = Body(d, a.at(1)), otherwise = Body(d, a.at(2)), results = step.results](
             Frame& frame) { store(frame, results, (real(test(frame)) != 0 ? then : otherwise).run(frame)); };
}

// The results are the carried values: both bodies read them.
Step loop(Decoder& d, const Instruction& step) {
  const Json& a = step.arguments;
  return [initial = d.operand<Arrays>(a.at(0)), test = Body(d, a.at(1)), body = Body(d, a.at(2)),
          carried = step.results](Frame& frame) {
    store(frame, carried, initial(frame));
    while (real(read_number(test.run(frame).at(0))) != 0) {
      Arrays next = body.run(frame);
      frame.settle(next);  // Or the lazy graph would grow with every iteration.
      store(frame, carried, std::move(next));
      allow_interruption();
    }
  };
}

// A loop whose count the host knows, so that no iteration waits for the one before. The results are the carried values,
// which the body reads, and then the rest of what it yields, joined along the first axis.
Step scan(Decoder& d, const Instruction& step) {
  constexpr int kIterationsPerWait = 1024;  // Bounds the lazy graph.
  const Json& a = step.arguments;
  return [index = d.symbol(a.at(0)), count = d.operand<int>(a.at(1)), initial = d.operand<Arrays>(a.at(2)),
          body = Body(d, a.at(3)), results = step.results, stream = step.stream](Frame& frame) {
    Arrays carried = initial(frame), pending;
    if (carried.size() > results.size()) fail("The MLX payload is damaged: a scan has too few results.");
    std::vector<Arrays> rows(results.size() - carried.size());
    for (int i = 0, end = count(frame); i < end; ++i) {
      frame.scalars[index] = int64_t{i};
      for (size_t k = 0; k < carried.size(); ++k) frame.arrays[results[k]] = carried[k];
      Arrays next = body.run(frame);
      for (size_t k = 0; k < carried.size(); ++k) carried[k] = next.at(k);
      for (size_t k = 0; k < rows.size(); ++k) pending.push_back(rows[k].emplace_back(next.at(carried.size() + k)));
      if ((i + 1) % kIterationsPerWait) continue;
      pending.insert(pending.end(), carried.begin(), carried.end());
      frame.settle(std::exchange(pending, {}));
      allow_interruption();
    }
    for (auto& parts : rows) {
      bool metal_lacks_it = !parts.empty() && parts[0].dtype() == mx::float64;
      carried.push_back(mx::concatenate(std::move(parts), 0, metal_lacks_it ? host_stream() : stream));
    }
    store(frame, results, std::move(carried));
  };
}

// From queries, keys, values, decays, betas and a state to the outputs and the last state.
Step gated_delta(Decoder& d, const Instruction& step) {
  return [inputs = d.operand<Arrays>(step.arguments), results = step.results, stream = step.stream](Frame& frame) {
    Arrays x = inputs(frame);
    Arrays made = mx::fast::gated_delta_update(x.at(0), x.at(1), x.at(2), x.at(3), x.at(4), x.at(5), {}, stream);
    if (stream.device == mx::Device::cpu) {  // On Metal the state comes out of the same kernel.
      recording::as_one_kernel("View", made[1], {recording::as_one_kernel("GatedDeltaUpdate", made[0], x)});
    }
    store(frame, results, std::move(made));
  };
}

Step random_bits(Decoder& d, const Instruction& step) {
  return
      [shape = d.operand<mx::Shape>(step.arguments.at(0)), results = step.results, stream = step.stream](Frame& frame) {
        store(frame, results, {mx::random::bits(shape(frame), mx::random::key(draw_key()), stream)});
      };
}

template <mx::array (group::Sequence::*exchange)(const mx::array&)>
Step collective(Decoder& d, const Instruction& step) {
  return [x = d.array(step.arguments.at(0)), results = step.results](Frame& frame) {
    store(frame, results, {(frame.collectives.*exchange)(frame.at(x))});
  };
}

template <int RankInfo::* number>
Step of_group(Decoder& d, const Instruction& step) {
  return [symbol = d.symbol(step.arguments.at(0))](Frame& frame) {
    frame.scalars[symbol] = int64_t{group::place().*number};
  };
}

// A chain of elementwise steps, which Metal runs as one kernel.
Step fused(Decoder& d, const Instruction& step) {
  auto sources = d.arrays(step.arguments.at(0));
  auto body = std::make_shared<Body>(d, step.arguments.at(1));
  if (!works_like_metal(step.stream)) {
    return [body, results = step.results](Frame& frame) { store(frame, results, body->run(frame)); };
  }
  auto steps = [body, sources, registers = d.array_count()](const Arrays& inputs) {
    Frame scratch;
    scratch.is_traced = true;
    scratch.arrays.resize(registers);
    store(scratch, sources, inputs);
    return body->run(scratch);
  };
  return [chain = std::make_shared<FusedChain>(steps), inputs = d.operand<Arrays>(step.arguments.at(0)),
          results = step.results](Frame& frame) { store(frame, results, (*chain)(inputs(frame))); };
}

}  // namespace

Builders statements() {
  return {{"let", let},
          {"size", size},
          {"item", item},
          {"reach", reach},
          {"require", require},
          {"check", check},
          {"check_indices", check_indices},
          {"cond", cond},
          {"loop", loop},
          {"fused", fused},
          {"scan", scan},
          {"submit", start},
          {"gated_delta", gated_delta},
          {"all_gather", collective<&group::Sequence::all_gather>},
          {"all_sum", collective<&group::Sequence::all_sum>},
          {"rank", of_group<&RankInfo::rank>},
          {"ranks", of_group<&RankInfo::size>},
          {"random_bits", random_bits}};
}

}  // namespace pomona::mlx
