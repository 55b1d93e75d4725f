#include "coreai/driver.h"

namespace pomona::coreai {
namespace {

PomonaDriver table;

// No exception may pass through a driver, so the first one waits here until it has returned.
class Reply : public PomonaReply {
 public:
  explicit Reply(Receiver receiver = [](const PomonaArgument&) {})
      : PomonaReply{receive, keep<DriverError>, keep<Error>}, receiver_(std::move(receiver)) {}

  void check() const {
    if (error_) std::rethrow_exception(error_);
  }

  Handle own(void* made) const {
    Handle handle = made ? Handle(made, table.release) : nullptr;
    check();
    if (!handle) throw DriverError("Core AI gave no reason");
    return handle;
  }

 private:
  static void receive(PomonaReply* reply, const PomonaArgument* given) {
    auto& self = *static_cast<Reply*>(reply);
    try {
      if (!self.error_) self.receiver_(*given);
    } catch (...) {
      self.error_ = std::current_exception();
    }
  }

  template <typename Kind>
  static void keep(PomonaReply* reply, const char* message) {
    auto& self = *static_cast<Reply*>(reply);
    if (!self.error_) self.error_ = std::make_exception_ptr(Kind(message));
  }

  Receiver receiver_;
  std::exception_ptr error_;
};

}  // namespace

Array array_of(const PomonaArray& array) {
  Shape shape(array.shape, array.shape + array.rank);
  Shape strides = array.strides ? Shape(array.strides, array.strides + array.rank) : dense_strides(shape);
  return {array.dtype, std::move(shape), std::move(strides), array.data};
}

PomonaArray lent(const Array& array) {
  return {array.dtype.c_str(), array.shape.size(), array.shape.data(), array.strides.data(), array.data};
}

namespace driver {

void install(const PomonaDriver& given) { table = given; }

PomonaDevice device() {
  Reply reply;
  PomonaDevice found{};
  table.device(&found, &reply);
  reply.check();
  return found;
}

Handle load(const PomonaAsset& asset, const Receiver& bookmark) {
  Reply reply(bookmark);
  return reply.own(table.load(&asset, &reply));
}

Handle resume(Bytes bookmark) {
  Reply reply;
  return reply.own(table.resume(bookmark.data(), bookmark.size(), &reply));
}

void forget(Bytes bookmark) {
  Reply reply;
  if (table.forget) table.forget(bookmark.data(), bookmark.size(), &reply);
  reply.check();
}

Handle load_function(const Handle& model, const std::string& name, const Receiver& parameter) {
  Reply reply(parameter);
  return reply.own(table.load_function(model.get(), name.c_str(), &reply));
}

void run(const Handle& function, std::span<const PomonaArgument> arguments, const Receiver& output) {
  Reply reply(output);
  table.run(function.get(), arguments.data(), arguments.size(), &reply);
  reply.check();
}

Handle make_state(const Handle& function, const std::string& name, const Array& initial) {
  Reply reply;
  PomonaArgument argument{name.c_str(), lent(initial), nullptr, true};
  return reply.own(table.make_state(function.get(), &argument, &reply));
}

Handle copy_state(const Handle& state) {
  Reply reply;
  return reply.own(table.copy_state(state.get(), &reply));
}

Array read_state(const Handle& state, const std::string& dtype) {
  Array values;
  Reply reply([&](const PomonaArgument& given) { values = converted(array_of(given.array), dtype); });
  table.read_state(state.get(), &reply);
  reply.check();
  return values;
}

void warn(const std::string& message) { table.warn(message.c_str()); }

}  // namespace driver
}  // namespace pomona::coreai

bool pomona_copy(const PomonaArray* from, const PomonaArray* to) try {
  pomona::copy(pomona::coreai::array_of(*from), pomona::coreai::array_of(*to));
  return true;
} catch (const std::exception&) {
  return false;
}
