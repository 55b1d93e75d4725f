// The driver's table, with exceptions for its errors and owners for its handles.
#pragma once

#include <functional>

#include "c/driver.h"
#include "core/envelope.h"
#include "core/error.h"
#include "core/values.h"

namespace pomona::coreai {

// Core AI's own error.
struct DriverError : Error {
  using Error::Error;
};

using Handle = std::shared_ptr<void>;
using Receiver = std::function<void(const PomonaArgument&)>;

// Each borrows from the other.
Array array_of(const PomonaArray& array);
PomonaArray lent(const Array& array);

namespace driver {

// Before any other function here is called.
void install(const PomonaDriver& table);

PomonaDevice device();
Handle load(const PomonaAsset& asset, const Receiver& bookmark);
Handle resume(Bytes bookmark);
void forget(Bytes bookmark);
Handle load_function(const Handle& model, const std::string& name, const Receiver& parameter);
void run(const Handle& function, std::span<const PomonaArgument> arguments, const Receiver& output);
Handle make_state(const Handle& function, const std::string& name, const Array& initial);
Handle copy_state(const Handle& state);
Array read_state(const Handle& state, const std::string& dtype);
void warn(const std::string& message);

}  // namespace driver
}  // namespace pomona::coreai
