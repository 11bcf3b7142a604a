// Replaces each CUDA operator by its CPU twin, run on the same memory and in stream order.
//
// On an idle stream it runs at once. Behind other work it is queued, and the caller runs ahead, as
// on a GPU. An operator with no CPU twin needs one written for it, as `dropout` is here.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "device.h"

using at::Tensor;
using c10::IValue;
using Values = std::vector<IValue>;

namespace {

// Their CUDA versions launch no kernel, or are replaced by hand below.
const std::set<std::string> kKept = {
    "aten::_efficientzerotensor",
    "aten::_fused_rms_norm",
    "aten::_fused_sdp_choice",
    "aten::_local_scalar_dense",
    "aten::_pin_memory",
    "aten::empty",
    "aten::empty_strided",
    "aten::is_pinned",
    "aten::is_set_to",
    "aten::native_dropout",
    "aten::record_stream",
    "aten::resize_",
    "aten::set_",
};

// While it lives, calls skip autograd, autocast, the profiler and every mode.
struct Plain {
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  at::RecordFunctionGuard unrecorded{false};
  c10::AutoGradMode no_grad{false};
};

// A CPU tensor on a CUDA tensor's memory. One that is on the CPU is copied, as a launch copies it.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) {
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
  }
  auto options = at::TensorOptions().dtype(tensor.dtype());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!(value.isTensorList() || value.isOptionalTensorList())) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, map_tensors(list.get(i), change));
  return list;
}

std::vector<Tensor> tensors_in(const Values& values) {
  std::vector<Tensor> found;
  for (auto& value : values) {
    map_tensors(value, [&](const Tensor& tensor) { return found.emplace_back(tensor); });
  }
  return found;
}

bool is_bad_index(const c10::Error& error) {
  return error.msg().find("out of bounds") != std::string::npos ||
         error.msg().find("index out of range") != std::string::npos;
}

void run_in_order(gpusim::Task work) {
  gpusim::run_in_order(c10::cuda::getCurrentCUDAStream().stream(), [work] {
    Plain plain;
    try {
      work();
    } catch (const c10::Error& error) {
      if (!is_bad_index(error)) fprintf(stderr, "gpusim: %.200s\n", error.msg().c_str());
      gpusim::fail_assert();
    }
  });
}

// A CPU generator that follows from the CUDA one's seed and offset, which it advances.
at::Generator draw(const std::optional<at::Generator>& given, c10::Device device) {
  auto generator =
      given && given->defined() ? *given : at::globalContext().defaultGenerator(device);
  auto offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return at::detail::createCPUGenerator(generator.current_seed() * 1000003 + offset);
}

// One call of an operator.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Values given)
      : op_(op), schema_(op.schema()), given_(std::move(given)), device_(find_device()) {}

  Values run() {
    c10::cuda::CUDAGuard guard(device_);
    Plain plain;
    C10_CUDA_CHECK(cudaPeekAtLastError());
    for (size_t i = 0; i < given_.size(); i++) host_.push_back(host_argument(i));

    auto stream = c10::cuda::getCurrentCUDAStream();
    if (needs_its_data_now()) stream.synchronize();
    bool queued = !gpusim::is_idle(stream.stream());
    Values results;
    if (!queued) {
      results = compute_now();
    } else if (makes_tensors()) {
      results = shapes_of_results();
    }
    resize_outs();
    auto [returned, made] = allocate(results);
    if (queued) {
      run_in_order([op = op_, host = host_, made = made] { fill(made, on_cpu(op, host)); });
    } else {
      fill(made, results);
    }
    C10_CUDA_CHECK(cudaPeekAtLastError());
    return returned;
  }

 private:
  bool takes_indices() const { return schema_.name().find("index") != std::string::npos; }

  bool makes_tensors() const {
    auto& returns = schema_.returns();
    return std::any_of(returns.begin(), returns.end(), [](auto& one) { return !one.alias_info(); });
  }

  c10::Device find_device() const {
    auto tensors = tensors_in(given_);
    auto first = std::find_if(tensors.begin(), tensors.end(),
                              [](const Tensor& one) { return one.defined() && one.is_cuda(); });
    auto device = first == tensors.end() ? c10::Device(at::kCUDA, c10::cuda::current_device())
                                         : first->device();
    for (auto& one : tensors) {
      TORCH_CHECK(!one.defined() || one.device() == device ||
                      (one.is_cpu() && (one.dim() == 0 || takes_indices())),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", one.device(), "!");
    }
    return device;
  }

  IValue host_argument(size_t i) const {
    auto& argument = schema_.arguments()[i];
    if (given_[i].isDevice()) return c10::Device(at::kCPU);
    if (argument.name() == "generator") return draw(given_[i].toOptional<at::Generator>(), device_);
    bool written = argument.alias_info() && argument.alias_info()->isWrite();
    return map_tensors(given_[i], [&](const Tensor& tensor) {
      return written && tensor.defined() && tensor.is_cpu() ? tensor : on_host(tensor);
    });
  }

  bool is_out(size_t i) const { return schema_.arguments()[i].is_out() && given_[i].isTensor(); }

  // Whether its results' shapes can't be learnt by a harmless trial.
  bool needs_its_data_now() const {
    if (op_.hasTag(at::Tag::data_dependent_output)) return true;
    if (op_.hasTag(at::Tag::dynamic_output_shape) && !takes_indices()) return true;
    for (auto& tensor : tensors_in(given_)) {
      if (takes_indices() && tensor.defined() && tensor.scalar_type() == at::kBool) return true;
    }
    for (size_t i = 0; i < given_.size(); i++) {
      if (is_out(i) && !given_[i].toTensor().numel()) return true;
    }
    return makes_tensors() &&
           (schema_.is_mutable() || op_.hasTag(at::Tag::nondeterministic_seeded));
  }

  static Values on_cpu(const c10::OperatorHandle& op, Values values) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &values);
    return values;
  }

  Values compute_now() {
    try {
      return on_cpu(op_, host_);
    } catch (const c10::Error& error) {
      if (!is_bad_index(error)) throw;
      Values results = shapes_of_results();
      gpusim::fail_assert();
      return results;
    }
  }

  // By a trial on zeros. The real inputs are not ready, and batch_norm would write to its own.
  Values shapes_of_results() const {
    Values zeros;
    for (auto& value : host_) {
      zeros.push_back(map_tensors(value, [](const Tensor& tensor) {
        bool number = !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return number ? tensor : at::zeros_like(tensor);
      }));
    }
    return on_cpu(op_, zeros);
  }

  void resize_outs() const {
    for (size_t i = 0; i < given_.size(); i++) {
      if (is_out(i) && given_[i].toTensor().sizes() != host_[i].toTensor().sizes()) {
        on_host(given_[i].toTensor().resize_(host_[i].toTensor().sizes()))
            .copy_(host_[i].toTensor());
      }
    }
  }

  IValue argument_aliased_by(const c10::AliasInfo& alias) const {
    for (size_t i = 0; i < given_.size(); i++) {
      auto* other = schema_.arguments()[i].alias_info();
      if (other && other->beforeSets() == alias.beforeSets()) return given_[i];
    }
    return {};
  }

  // What the call returns, and a view on the host of each of those that is new.
  std::pair<Values, Values> allocate(const Values& results) const {
    Values returned, made(schema_.returns().size());
    for (size_t i = 0; i < made.size(); i++) {
      if (auto* alias = schema_.returns()[i].alias_info()) {
        returned.push_back(argument_aliased_by(*alias));
        continue;
      }
      returned.push_back(map_tensors(results[i], [&](const Tensor& one) {
        return one.defined() ? at::empty_like(one, one.options().device(device_)) : one;
      }));
      made[i] = map_tensors(returned.back(), on_host);
    }
    return {returned, made};
  }

  static void fill(const Values& made, const Values& results) {
    for (size_t i = 0; i < made.size(); i++) {
      auto to = tensors_in({made[i]}), from = tensors_in({results[i]});
      for (size_t at = 0; at < to.size(); at++) {
        if (to[at].defined()) to[at].copy_(from[at]);
      }
    }
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Values given_, host_;
  c10::Device device_;
};

void compute(const c10::OperatorHandle& op, Values* stack) {
  auto first = stack->end() - op.schema().arguments().size();
  Values given(first, stack->end());
  stack->erase(first, stack->end());
  for (auto& value : Call(op, std::move(given)).run()) stack->push_back(std::move(value));
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!(to.is_cuda() && from.is_cuda())) {
    // To and from the host, torch calls cudaMemcpyAsync. For any other layout it adds a kernel.
    bool plain = to.is_contiguous() && from.is_contiguous() && to.sizes() == from.sizes() &&
                 to.dtype() == from.dtype();
    if (plain) return at::native::copy_(to, from, non_blocking);
    auto like_target = [&](const Tensor& place) {
      return at::empty(to.sizes(), to.options().device(place.device()));
    };
    return to.copy_(like_target(to).copy_(like_target(from).copy_(from)));
  }
  c10::cuda::CUDAGuard guard(to.device());
  Plain plain;
  C10_CUDA_CHECK(cudaPeekAtLastError());
  run_in_order(
      [target = on_host(to), source = on_host(from.expand_as(to))] { target.copy_(source); });
  return to;
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  if (train == false) p = 0;
  auto mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

bool needs_replacing(const c10::OperatorHandle& op) {
  auto& name = op.schema().name();
  auto& returns = op.schema().returns();
  bool view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         !view && !kKept.contains(name);
}

}  // namespace

// Called as torch is imported: see build.py.
extern "C" void gpusim_replace_operators() {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  c10::WarningUtils::WarningHandlerGuard no_warning_of_overriding(&silent);

  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    if (auto op = dispatcher.findSchema(name); op && needs_replacing(*op)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<compute>());
    }
  }
  library.impl("copy_", TORCH_FN(copy));
  library.impl("native_dropout", TORCH_FN(dropout));

  // These choose operators that have no CPU twin.
  auto& context = at::globalContext();
  context.setUserEnabledCuDNN(false);
  context.setSDPUseFlash(false);
  context.setSDPUseMemEfficient(false);
  context.setSDPUseCuDNN(false);
}
