#include "accesses.h"

#include <set>

#include "host_accesses.h"
#include "memory.h"
#include "runtime.h"

namespace simcuda {
namespace {

using Names = std::set<std::string_view>;

// These have kernels, which look only at the shapes of their tensors.
const Names kTouchNothing = {"aten::_fused_sdp_choice", "aten::is_set_to", "aten::resize_", "aten::set_"};

// Of their first argument, these touch only what the indices or the mask select.
const Names kSelective = {
    "aten::_embedding_bag", "aten::_embedding_bag_forward_only", "aten::_index_put_impl_",
    "aten::embedding_renorm_", "aten::gather", "aten::index", "aten::index_add_", "aten::index_copy_",
    "aten::index_fill_", "aten::index_reduce_", "aten::index_select", "aten::masked_fill_",
    "aten::masked_scatter_", "aten::masked_select", "aten::put_", "aten::scatter_",
    "aten::scatter_add_", "aten::scatter_reduce_", "aten::take"};

// These read device values on the host, though they have no tag that says so.
const Names kUntaggedWaits = {
    "aten::_linalg_eigh", "aten::_linalg_eigvals", "aten::_linalg_svd",
    "aten::_nested_tensor_from_mask_left_aligned", "aten::histc", "aten::linalg_eig",
    "aten::linalg_eigvals", "aten::linalg_matrix_exp"};

bool host_waits_for(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // it depends on the indices
  if (name == "aten::repeat_interleave") return arguments.back().isNone();  // output_size
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         kUntaggedWaits.contains(name);
}

template <class Visit>
void visit_tensors(const c10::IValue& value, Visit visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) visit_tensors(item, visit);
  }
}

// Whether one memcpy can reach the host's tensor. Otherwise the host goes through a pageable one.
bool reachable(const at::Tensor& host, const at::Tensor& device) {
  if (host.numel() != device.numel()) return false;
  return host.is_contiguous() || (host.is_non_overlapping_and_dense() &&
                                  host.strides() == device.strides() && host.dtype() == device.dtype());
}

void copy_between_devices(Touch write, Touch read) {
  const StreamKey from = current_stream(read.storage.device), to = current_stream(write.storage.device);
  order::stream_waits(from, to);
  order::perform(from, "aten::copy_", {std::move(read), std::move(write)});
  order::stream_waits(to, from);
}

void copy_with_host(Touch on_host, Touch on_device, bool direct, bool non_blocking) {
  const StreamKey stream = current_stream(on_device.storage.device);
  if (direct && memory().is_pinned(reinterpret_cast<void*>(on_host.bytes.start()))) {
    order::perform(stream, "aten::copy_", {std::move(on_host), std::move(on_device)});
    if (non_blocking) order::note(order::kNonBlockingCopy);
    return non_blocking ? watch_host_operators(true) : order::host_waits(stream);
  }
  const bool to_host = on_host.writes;
  const auto on_the_host = [&] {
    if (order::busy(reinterpret_cast<void*>(on_host.storage.start))) {
      order::perform(std::nullopt, "aten::copy_", {std::move(on_host)});
    }
  };
  if (!to_host) on_the_host();
  order::perform(stream, "aten::copy_", {std::move(on_device)});
  if (to_host || !non_blocking) order::host_waits(stream);
  if (to_host) on_the_host();
}

}  // namespace

std::optional<Touch> touch_of(const at::Tensor& tensor, bool writes) {
  return touch_of(*tensor.unsafeGetTensorImpl(), writes);
}

std::optional<Touch> touch_of(const c10::TensorImpl& tensor, bool writes) {
  const bool plain = tensor.has_storage() && !tensor.is_python_dispatch() && !tensor.is_nested() &&
                     !tensor.key_set().has(c10::DispatchKey::Functionalize);
  if (!plain || !(tensor.is_cpu() || tensor.is_cuda()) || tensor.numel() == 0) return std::nullopt;
  const c10::Storage& storage = tensor.unsafe_storage();
  const auto start = reinterpret_cast<uintptr_t>(storage.data());
  if (!start) return std::nullopt;
  const size_t element = tensor.itemsize();
  return Touch{{tensor.is_cpu() ? kHost : tensor.device().index(), start, storage.nbytes()},
               {start + tensor.storage_offset() * element, element, tensor.sizes(), tensor.strides()},
               tensor.sizes().vec(),
               writes};
}

void visit_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                     c10::function_ref<void(const at::Tensor&, Touch, bool)> visit) {
  if (kTouchNothing.contains(schema.name())) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias && !alias->isWrite()) continue;  // the result is a view of it
    visit_tensors(arguments[i], [&](const at::Tensor& tensor) {
      auto touch = touch_of(tensor, /*writes=*/alias != nullptr);
      if (!touch) return;
      touch->selective = i == 0 && kSelective.contains(schema.name());
      visit(tensor, std::move(*touch), arguments[i].isOptionalTensorList());
    });
  }
}

void note_operator(const c10::OperatorHandle& op, c10::Device device,
                   c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results) {
  const std::string& name = op.schema().name();
  const StreamKey stream = current_stream(device.index());
  std::vector<Touch> touches, masks;
  visit_arguments(op.schema(), arguments, [&](const at::Tensor& tensor, Touch touch, bool is_index) {
    const bool is_mask = tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
    if (is_index && (is_mask || tensor.is_cpu())) {
      masks.push_back(std::move(touch));
    } else if (!tensor.is_cpu()) {
      touches.push_back(std::move(touch));
    } else if (order::busy(tensor.storage().data())) {
      order::perform(std::nullopt, name, {std::move(touch)});  // a scalar, which is passed by value
    }
  });
  // First a mask is counted, and indices from the host are copied. The host waits for both.
  if (!masks.empty()) {
    order::perform(stream, name, std::move(masks));
    order::host_waits(stream);
  }
  for (const c10::IValue& result : results) {
    visit_tensors(result, [&](const at::Tensor& tensor) {
      auto touch = touch_of(tensor, /*writes=*/true);
      const auto same_block = [&](const Touch& other) { return other.storage.start == touch->storage.start; };
      if (touch && std::ranges::none_of(touches, same_block)) touches.push_back(std::move(*touch));
    });
  }
  order::perform(stream, name, std::move(touches));
  if (host_waits_for(op, arguments)) order::host_waits(stream);
}

void note_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  auto write = touch_of(to, /*writes=*/true), read = touch_of(from, /*writes=*/false);
  if (!write || !read || to.is_same(from)) return;
  if (to.device() != from.device()) write->storage.copied_from = read->storage.start;
  if (to.is_cpu()) {
    copy_with_host(std::move(*write), std::move(*read), reachable(to, from), non_blocking);
  } else if (from.is_cpu()) {
    copy_with_host(std::move(*read), std::move(*write), reachable(from, to), non_blocking);
  } else {
    copy_between_devices(std::move(*write), std::move(*read));
  }
}

void note_move(const void* to, const c10::Storage& from, size_t size) {
  if (size == 0) return;
  const int device = from.device().index();
  const auto touch = [&](const void* block, size_t block_size, bool writes) {
    const auto start = reinterpret_cast<uintptr_t>(block);
    return Touch{{device, start, block_size}, {start, size}, {static_cast<int64_t>(size)}, writes};
  };
  order::perform(current_stream(device), "aten::resize_",
                 {touch(from.data(), from.nbytes(), false), touch(to, size, true)});
}

}  // namespace simcuda
