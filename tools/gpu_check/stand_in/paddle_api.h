// Provides as much of Paddle's C++ interface as custom_ops/paddle uses. The tensors are Python's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

namespace stand_in {

// Describes a tensor of Python's. binding.py mirrors this struct and the next.
struct View {
  int64_t shape[6];
  int32_t rank;
  int32_t dtype;
  int32_t device;  // The CPU is -1.
  void* data;
  void* owner;
};

struct Argument {
  const View* views;
  int32_t count;  // This is -1 for a number.
  double number;
};

// Holds the callbacks into Python. `give` hands it an output of the running op.
struct Python {
  void (*allocate)(View*);
  void (*give)(void* owner);
  void (*release)(void* owner);
  void* (*current_stream)();  // This is null on real GPUs, where torch uses each one's default stream
};
inline Python python;

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw std::runtime_error(text.str());
}

}  // namespace stand_in

#define PD_CHECK(condition, ...) ((condition) ? void() : stand_in::fail(__VA_ARGS__))

namespace paddle {

using std::optional;
enum DataType { FLOAT32, BFLOAT16, FLOAT16, INT32, UINT8 };

struct Dims : std::vector<int64_t> {
  int size() const { return static_cast<int>(vector::size()); }

  friend std::ostream& operator<<(std::ostream& text, const Dims& dims) {
    for (const int64_t length : dims) text << length << ' ';
    return text;
  }
};

struct Place {
  int32_t device;
  int32_t GetDeviceId() const { return device; }
  bool operator==(Place other) const { return device == other.device; }
};

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(const stand_in::View& view) : view_(view), owner_(view.owner, stand_in::python.release) {}

  std::vector<int64_t> shape() const { return {view_.shape, view_.shape + view_.rank}; }
  Dims dims() const { return {shape()}; }
  DataType dtype() const { return static_cast<DataType>(view_.dtype); }
  Place place() const { return {view_.device}; }
  bool is_cpu() const { return view_.device < 0; }
  bool is_gpu() const { return !is_cpu(); }
  void* data() const { return view_.data; }
  void* stream() const {
    return stand_in::python.current_stream ? stand_in::python.current_stream() : nullptr;
  }
  void give() const { stand_in::python.give(view_.owner); }

  int64_t numel() const {
    int64_t count = 1;
    for (const int64_t length : shape()) count *= length;
    return count;
  }

 private:
  stand_in::View view_ = {};
  std::shared_ptr<void> owner_;
};

inline Tensor empty(const std::vector<int64_t>& shape, DataType dtype, Place place) {
  stand_in::View view{{}, static_cast<int32_t>(shape.size()), dtype, place.device, nullptr, nullptr};
  std::copy(shape.begin(), shape.end(), view.shape);
  stand_in::python.allocate(&view);
  PD_CHECK(view.owner, "out of memory");
  return Tensor(view);
}

// Gives the blob back at once, since the binding has written nothing to it.
template <class Layout, class Deleter>
Tensor from_blob(void* blob, const std::vector<int64_t>& shape, DataType dtype, Layout, Place place,
                 Deleter deleter) {
  deleter(blob);
  return empty(shape, dtype, place);
}

inline std::string Optional(const char* name) { return name; }
inline std::string Vec(const char* name) { return name; }

}  // namespace paddle

namespace common {
inline paddle::Dims make_ddim(const std::vector<int64_t>& shape) { return {shape}; }
}  // namespace common

namespace phi {
enum class DataLayout { NCHW };
inline size_t SizeOf(paddle::DataType type) {
  if (type == paddle::UINT8) return 1;
  if (type == paddle::BFLOAT16 || type == paddle::FLOAT16) return 2;
  return 4;
}
}  // namespace phi

namespace stand_in {

using paddle::Tensor;

// Holds one argument, and converts it to the type that the op declares.
struct Value {
  std::vector<Tensor> tensors;
  std::optional<double> number;

  template <class T>
  decltype(auto) as() {
    using Plain = std::decay_t<T>;
    PD_CHECK(number.has_value() == std::is_arithmetic_v<Plain>, "a tensor and a number are mixed up");
    if constexpr (std::is_arithmetic_v<Plain>) {
      return static_cast<Plain>(*number);
    } else if constexpr (std::is_same_v<Plain, Tensor>) {
      return tensors.at(0);
    } else if constexpr (std::is_same_v<Plain, std::optional<Tensor>>) {
      return tensors.empty() ? Plain() : Plain(tensors[0]);
    } else {
      return (tensors);  // The parentheses make this a reference.
    }
  }
};

inline std::map<std::string, std::function<void(std::vector<Value>&)>> ops;

// Hands an argument to Python if the op takes it by mutable reference.
template <class Parameter>
void give_if_changed(const Value& value) {
  if constexpr (std::is_same_v<Parameter, Tensor&>) value.tensors[0].give();
}

// An op's outputs are those that it returns, and then the inputs that it changes.
template <class Result, class... Parameters, size_t... I>
void run(Result (*op)(Parameters...), std::vector<Value>& values, std::index_sequence<I...>) {
  PD_CHECK(values.size() == sizeof...(I), "the op takes ", sizeof...(I), " arguments");
  if constexpr (std::is_void_v<Result>) {
    op(values[I].template as<Parameters>()...);
  } else {
    for (const Tensor& output : op(values[I].template as<Parameters>()...)) output.give();
  }
  (give_if_changed<Parameters>(values[I]), ...);
}

// Registers an op in `ops`, and ignores the rest of its declaration.
struct OpBuilder {
  const char* name;

  OpBuilder Inputs(std::initializer_list<std::string>) const { return *this; }
  OpBuilder Attrs(std::initializer_list<const char*>) const { return *this; }
  OpBuilder Outputs(std::initializer_list<const char*>) const { return *this; }
  OpBuilder SetInplaceMap(std::initializer_list<std::pair<const char*, const char*>>) const { return *this; }

  template <class Result, class... Parameters>
  bool SetKernelFn(Result (*op)(Parameters...)) const {
    ops[name] = [op](std::vector<Value>& values) {
      run(op, values, std::index_sequence_for<Parameters...>{});
    };
    return true;
  }
};

}  // namespace stand_in

#define PD_KERNEL(function) function
#define PD_BUILD_OP(name) \
  const bool name##_is_registered = stand_in::OpBuilder { #name }
