// Turns Python's tensors into pointers and strides, after checking their type and shape.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "functions.h"
#include "matrix.h"
#include "simd.h"

namespace polyrail {

namespace nb = nanobind;

using Tensor = nb::ndarray<nb::device::cpu>;
using MaybeTensor = std::optional<Tensor>;

constexpr int64_t kAny = -1;

inline void require(bool condition, const char* subject, const char* complaint) {
  if (!condition) throw std::invalid_argument(std::string(subject) + " " + complaint);
}

template <class T>
bool holds(const Tensor& tensor) {
  using Code = nb::dlpack::dtype_code;
  Code code = std::is_same_v<T, int32_t> || kIsInt8<T> ? Code::Int
              : std::is_same_v<T, uint8_t>             ? Code::UInt
              : std::is_same_v<T, BFloat16>            ? Code::Bfloat
                                                       : Code::Float;
  return tensor.dtype() == nb::dlpack::dtype{uint8_t(code), 8 * sizeof(T), 1};
}

template <class T = float>
Matrix<T> matrix(const char* name, const Tensor& tensor, int64_t rows = kAny,
                 int64_t columns = kAny) {
  require(holds<T>(tensor), name, "has the wrong dtype");
  require(tensor.ndim() == 2, name, "must have two dimensions");
  Matrix<T> view{static_cast<T*>(tensor.data()), int64_t(tensor.shape(0)), int64_t(tensor.shape(1)),
                 tensor.stride(0)};
  require(rows == kAny || view.rows == rows, name, "has the wrong number of rows");
  require(columns == kAny || view.columns == columns, name, "has the wrong number of columns");
  require(view.columns <= 1 || tensor.stride(1) == 1, name, "must have contiguous rows");
  return view;
}

template <class T = float>
T* array(const char* name, const Tensor& tensor, int64_t size) {
  require(holds<T>(tensor), name, "has the wrong dtype");
  require(tensor.ndim() == 1 && int64_t(tensor.size()) == size, name, "has the wrong shape");
  require(size <= 1 || tensor.stride(0) == 1, name, "must be contiguous");
  return static_cast<T*>(tensor.data());
}

// For an argument that may be absent, in which case the result is null.
template <class T = float>
T* optional_array(const char* name, const MaybeTensor& tensor, int64_t size) {
  return tensor ? array<T>(name, *tensor, size) : nullptr;
}

// Calls `run` with a value of the type that the weights hold.
template <class Run>
auto with_type_of(const Tensor& weights, Run run) {
  if (holds<BFloat16>(weights)) return run(BFloat16{});
  if (holds<Float16>(weights)) return run(Float16{});
  return run(float{});
}

using ActivationName = std::optional<std::string>;

inline Activation activation_named(const ActivationName& name) {
  if (!name) return Activation::kNone;
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "squared_relu") return Activation::kSquaredRelu;
  if (name == "clamped_silu") return Activation::kClampedSilu;
  require(name == "relu", name->c_str(), "is not an activation");
  return Activation::kRelu;
}

// The largest kernels have source files of their own, so that they compile in parallel.
void define_attention(nb::module_& module);
void define_products(nb::module_& module);
void define_recurrent(nb::module_& module);

}  // namespace polyrail
