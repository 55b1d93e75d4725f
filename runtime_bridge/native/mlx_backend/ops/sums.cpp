#include "mlx_backend/ops/sums.h"

#include <mlx/ops.h>

#include <cmath>

namespace pomona::mlx {
namespace {

using A = mx::array;
using S = mx::Stream;
using Axes = std::vector<int>;

// A long run is added in blocks of this many terms, then the blocks' totals in the same way.
constexpr int kBlock = 128;

struct Addition {
  float zero;
  A (*pair)(const A&, const A&, mx::StreamOrDevice);
  A (*total)(const A&, const Axes&, bool keep, mx::StreamOrDevice);
  A (*running)(const A&, int axis, S);
};

constexpr Addition kPlain{0, mx::add, mx::sum,
                          [](const A& x, int axis, S s) { return mx::cumsum(x, axis, false, true, x.dtype(), s); }};
constexpr Addition kOfLogarithms{-INFINITY, mx::logaddexp, mx::logsumexp,
                                 [](const A& x, int axis, S s) { return mx::logcumsumexp(x, axis, false, true, s); }};

bool needs_blocks(S s, const A& x, size_t terms) {
  return mx::issubdtype(x.dtype(), mx::floating) && is_long(s, terms);
}

A part(const A& x, int axis, int start, int stop, S s) {
  mx::Shape starts(x.ndim(), 0), stops = x.shape();
  starts[axis] = start;
  stops[axis] = stop;
  return mx::slice(x, std::move(starts), std::move(stops), s);
}

// Keeps the axis. The blocks are views, so the terms are read once and never copied.
A total_along(const Addition& add, const A& x, int axis, S s) {
  int length = x.shape(axis), blocks = length / kBlock;
  if (blocks < 2) return add.total(x, {axis}, true, s);
  A grid = mx::unflatten(part(x, axis, 0, blocks * kBlock, s), axis, {blocks, kBlock}, s);
  A total = total_along(add, add.total(grid, {axis + 1}, false, s), axis, s);
  if (length % kBlock == 0) return total;
  return add.pair(total, add.total(part(x, axis, blocks * kBlock, length, s), {axis}, true, s), s);
}

A total(const Addition& add, A x, const Axes& axes, bool keep, S s) {
  A plain = add.total(x, axes, keep, s);  // Unevaluated, this costs nothing. It checks the axes, and gives the shape.
  if (!plain.size() || !needs_blocks(s, x, x.size() / plain.size())) return plain;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis)
    x = total_along(add, x, (*axis + x.ndim()) % x.ndim(), s);
  return mx::reshape(x, plain.shape(), s);
}

// Along the last axis: each block's own running total, and that of all the blocks before it.
A running_along_rows(const Addition& add, const A& x, S s) {
  int last = int(x.ndim()) - 1, length = x.shape(last), blocks = (length - 1) / kBlock + 1;
  if (blocks <= 2) return add.running(x, last, s);
  auto padded = [&](const A& rows, int before, int after) {
    return mx::pad(rows, {last}, {before}, {after}, A(add.zero, x.dtype()), "constant", s);
  };
  A grid = mx::unflatten(padded(x, 0, (kBlock - length % kBlock) % kBlock), last, {blocks, kBlock}, s);
  A within = add.running(grid, last + 1, s);
  A totals = mx::squeeze(part(within, last + 1, kBlock - 1, kBlock, s), last + 1, s);
  A before = running_along_rows(add, padded(part(totals, last, 0, blocks - 1, s), 1, 0), s);
  return part(mx::flatten(add.pair(within, mx::expand_dims(before, -1, s), s), last, last + 1, s), last, 0, length, s);
}

A running(const Addition& add, const A& x, int axis, S s) {
  if (!x.size() || !needs_blocks(s, x, x.shape(axis))) return add.running(x, axis, s);
  return mx::moveaxis(running_along_rows(add, mx::moveaxis(x, axis, -1, s), s), -1, axis, s);
}

}  // namespace

// A CPU adds one term after another. Metal spreads a row over hundreds of threads, each of which does so.
bool is_long(S stream, size_t terms) { return terms > (stream.device == mx::Device::gpu ? 1 << 18 : 1 << 10); }

A sum(S stream, A x, Axes axes, bool keep) { return total(kPlain, std::move(x), axes, keep, stream); }

A mean(S stream, A x, Axes axes, bool keep) {
  A all = sum(stream, x, axes, keep);
  if (!all.size() || !needs_blocks(stream, x, x.size() / all.size())) return mx::mean(x, axes, keep, stream);
  return mx::divide(all, A(double(x.size() / all.size()), x.dtype()), stream);
}

A logsumexp(S stream, A x, Axes axes, bool keep) { return total(kOfLogarithms, std::move(x), axes, keep, stream); }

A cumsum(S stream, A x, int axis) { return running(kPlain, x, axis, stream); }

A logcumsumexp(S stream, A x, int axis) { return running(kOfLogarithms, x, axis, stream); }

}  // namespace pomona::mlx
