#include "core/expression.h"

#include "core/error.h"

namespace pomona {

Expression::Expression(const Node& node, SymbolTable* table) {
  if (node.is_text()) {
    head_ = Variable{node.text(), table ? symbol_index(*table, node.text()) : 0};
  } else if (node.is_list()) {
    std::vector<Node> items = node.items();
    if (items.empty()) fail("a size is malformed");
    const ScalarOperator& head = scalar_operator(items[0].text());
    if (items.size() != head.operands + 1) fail("a size is malformed");
    head_ = &head;
    for (size_t i = 1; i < items.size(); ++i) operands_.emplace_back(items[i], table);
  } else if (Value number = node.constant(); std::holds_alternative<double>(number)) {
    head_ = Number(std::get<double>(number));
  } else {
    head_ = Number(std::holds_alternative<bool>(number) ? int64_t{node.flag()} : node.integer());
  }
}

template <typename Lookup>
Number Expression::evaluate_with(const Lookup& value_of) const {
  if (auto* number = std::get_if<Number>(&head_)) return *number;
  if (auto* variable = std::get_if<Variable>(&head_)) return value_of(*variable);
  Number left = operands_[0].evaluate_with(value_of);
  Number right = operands_.size() > 1 ? operands_[1].evaluate_with(value_of) : left;
  return std::get<const ScalarOperator*>(head_)->apply(left, right);
}

Number Expression::evaluate(const Sizes& sizes) const {
  return evaluate_with([&](const Variable& symbol) {
    auto found = sizes.find(symbol.name);
    if (found == sizes.end())
      fail("A size cannot be computed for these inputs: none gives ", written(symbol.name), ".");
    return Number(found->second);
  });
}

Number Expression::evaluate_by_index(std::span<const Number> symbols) const {
  return evaluate_with([&](const Variable& symbol) { return symbols[symbol.index]; });
}

std::vector<Expression> read_shape(const Node& node) {
  return node.each([](const Node& size) { return Expression(size); });
}

Shape evaluate(const std::vector<Expression>& shape, const Sizes& sizes) {
  Shape result;
  result.reserve(shape.size());
  for (const Expression& each : shape) result.push_back(each.size(sizes));
  return result;
}

bool Condition::holds(const Sizes& sizes) const try { return real(test.evaluate(sizes)) != 0; } catch (const Error&) {
  return false;
}

}  // namespace pomona
