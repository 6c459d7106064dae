// The Python bindings for the kernels that keep a state for each sequence.
#include "boundary.h"
#include "recurrent.h"

namespace polyrail {
namespace {

StateSlots state_slots(int64_t tokens, int64_t state_size, const Tensor& starts,
                       const MaybeTensor& states, const MaybeTensor& sources,
                       const MaybeTensor& targets) {
  require(!states || (sources && targets), "states", "must come with their sources and targets");
  require(starts.size() > 0, "query_starts", "is empty");
  int64_t sequences = starts.size() - 1;
  return {.sequences = sequences,
          .tokens = tokens,
          .starts = array<int32_t>("query_starts", starts, sequences + 1),
          .states = states ? matrix("states", *states, kAny, state_size) : Matrix<float>{},
          .sources = optional_array<int32_t>("state_sources", sources, sequences),
          .targets = optional_array<int32_t>("state_targets", targets, tokens)};
}

Call causal_conv(Tensor x, Tensor weight, MaybeTensor bias, bool silu, Tensor starts,
                 MaybeTensor states, MaybeTensor sources, MaybeTensor targets, Tensor out) {
  auto input = matrix("x", x);
  auto taps = matrix("weight", weight, kAny, input.columns);
  int64_t state_size = (taps.rows - 1) * input.columns;
  return CausalConv{.slots = state_slots(input.rows, state_size, starts, states, sources, targets),
                    .x = input,
                    .weight = taps,
                    .bias = optional_array("bias", bias, input.columns),
                    .activation = silu ? Activation::kSilu : Activation::kNone,
                    .out = matrix("out", out, input.rows, input.columns)};
}

void make_shape(RecurrenceShape* shape, int64_t heads, int64_t groups, int64_t key_dim,
                int64_t value_dim) {
  require(std::min({heads, groups, key_dim, value_dim}) > 0, "a state's sizes", "must be positive");
  require(heads % groups == 0, "groups", "must divide the heads");
  *shape = {heads, groups, key_dim, value_dim};
}

Call linear_recurrence(const RecurrenceShape& shape, Tensor q, Tensor k, Tensor v, Tensor dt,
                       MaybeTensor beta, MaybeTensor skip, Tensor a_log, Tensor dt_bias,
                       float min_time_step, float max_time_step, Tensor starts, MaybeTensor states,
                       MaybeTensor sources, MaybeTensor targets, Tensor out) {
  require(!beta != !skip, "one of beta and skip", "must be given");
  require(min_time_step <= max_time_step, "the time step's limits", "are in the wrong order");
  auto values = matrix("v", v, kAny, shape.heads * shape.value_dim);
  int64_t rows = values.rows, keys = shape.groups * shape.key_dim;
  return LinearRecurrence{
      .shape = shape,
      .slots = state_slots(rows, shape.state_size(), starts, states, sources, targets),
      .q = matrix("q", q, rows, keys),
      .k = matrix("k", k, rows, keys),
      .v = values,
      .dt = matrix("dt", dt, rows, shape.heads),
      .beta = beta ? matrix("beta", *beta, rows, shape.heads) : Matrix<float>{},
      .skip = optional_array("skip", skip, shape.heads),
      .a_log = array("a_log", a_log, shape.heads),
      .dt_bias = array("dt_bias", dt_bias, shape.heads),
      .min_time_step = min_time_step,
      .max_time_step = max_time_step,
      .out = matrix("out", out, rows, values.columns)};
}

}  // namespace

void define_recurrent(nb::module_& module) {
  nb::class_<RecurrenceShape>(module, "RecurrenceShape")
      .def("__init__", make_shape)
      .def("state_size", &RecurrenceShape::state_size);
  module.def("causal_conv", causal_conv).def("linear_recurrence", linear_recurrence);
}

}  // namespace polyrail
