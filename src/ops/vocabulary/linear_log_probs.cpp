// Log-probs from hidden states: the logits are made, scored and dropped a chunk of rows at a time.
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/stack.h>

#include "ops/vocabulary/token_log_probs.h"

namespace rlguard::ops {
namespace {

/// Rows of the weight that are converted at a time. On the CPU, their product stays in the cache.
constexpr int64_t kSlab = 8192, kCpuSlab = 1024;
/// Logits in a chunk, unless the call says otherwise.
constexpr int64_t kChunkElements = int64_t{1} << 26;

/// The rows of a chunk that are multiplied: all, unless the mask can be read without a wait.
class KeptRows {
 public:
  explicit KeptRows(const Job& chunk) {
    if (!chunk.mask.defined() || !reads_without_waiting(chunk.mask)) return;
    const at::Tensor kept = chunk.mask.nonzero().squeeze(1);
    if (kept.numel() < chunk.mask.numel()) indices_ = kept;
  }

  bool are_all() const { return !indices_.defined(); }
  at::Tensor of(const at::Tensor& all) const {
    return are_all() ? all : all.index_select(0, indices_);
  }
  void put(const at::Tensor& all, const at::Tensor& kept) const {
    if (all.is_same(kept)) return;
    are_all() ? all.copy_(kept) : all.index_copy_(0, indices_, kept.to(all.scalar_type()));
  }

 private:
  at::Tensor indices_;
};

class LinearScoring {
 public:
  explicit LinearScoring(const LinearTokenLogProbsCall& call)
      : call_(call),
        hidden_(call.hidden),
        weight_(call.weight),
        bias_(call.bias),
        dtype_(has_float64({hidden_, weight_, bias_}) ? at::kDouble : at::kFloat),
        scoring_(call, logits_stand_in()) {
    if (const int64_t size = call.chunk_size.value_or(1); size < 1)
      call.refuse("chunk_size", "be at least 1", std::to_string(size));
  }

  Tensors forward() {
    Tensors results = scoring_.add_results();
    const Job& whole = scoring_.job();
    if (whole.data().is_meta() || whole.data().numel() == 0) {
      results[TokenScoring::kHealth] = scoring_.score(whole);
      return results;
    }
    Tensors healths;
    each_chunk([&](int64_t first, const Job& chunk, const at::Tensor& /*hidden*/) {
      const at::Tensor culprit = healths.emplace_back(scoring_.score(chunk))[kernels::kCulprit];
      const int64_t shift = kernels::Culprit::key(first * width(), 0, 0);
      culprit.clamp_max_(kernels::Culprit::kNone - shift).add_(shift);
    });
    const at::Tensor all = at::stack(healths);
    const at::Tensor& health = results[TokenScoring::kHealth] = healths[0];
    health.slice(0, 0, kernels::kCulprit).copy_(all.slice(1, 0, kernels::kCulprit).sum(0));
    health[kernels::kCulprit].copy_(all.select(1, kernels::kCulprit).min());
    scoring_.conclude(health);
    return results;
  }

  Tensors backward() {
    Tensors gradients{call_.gradient_for(0, hidden_), call_.gradient_for(1, weight_),
                      call_.gradient_for(2, bias_)};
    const auto temperature = static_cast<int>(gradients.size());
    if (!hidden_.tensor.is_meta()) {
      scoring_.add_incoming_gradients(temperature);
      fill_in(gradients);
    }
    gradients.push_back(scoring_.temperature_gradient(temperature));
    return gradients;
  }

 private:
  /// Those of the hidden states, the weight and any bias.
  void fill_in(const Tensors& gradients) {
    // Sums over chunks are kept in the compute type.
    Tensors sums(3);
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      sums[k] =
          (k == 0 || gradients[k].scalar_type() == dtype_ ? gradients[k]
                                                          : per_position(gradients[k], dtype_))
              .zero_();
    }
    each_chunk([&](int64_t first, const Job& chunk, const at::Tensor& hidden) {
      const at::Tensor& of_logits = chunk.data();
      scoring_.differentiate_temperature(chunk);
      scoring_.differentiate_logits(chunk, of_logits);
      if (is_listed()) return add_listed_gradients(first, chunk, hidden, sums);
      if (sums[2].defined()) sums[2].add_(of_logits.sum(0));
      const at::Tensor scale = scale_for_float16(of_logits);
      // A dropped row's gradient is 0, but 0 times its NaN would not be.
      const at::Tensor dropped = chunk.mask.logical_not().unsqueeze(1);
      const KeptRows rows(chunk);
      const at::Tensor kept = rows.of(hidden.masked_fill(dropped, 0));
      const at::Tensor of_hidden = per_position(kept, dtype_).zero_();
      each_slab([&](auto slab) {
        const at::Tensor part = rows.of(slab(of_logits, 1));
        if (sums[0].defined()) add_product(of_hidden, part, slab(weight_.tensor, 0), scale);
        if (sums[1].defined()) add_product(slab(sums[1], 0), part.t(), kept, scale);
      });
      if (!sums[0].defined()) return;
      const at::Tensor own = as_rows(sums[0]).narrow(0, first, hidden.size(0));
      rows.put(own, of_hidden);
      own.masked_fill_(dropped, 0);
    });
    for (size_t k = 1; k < gradients.size(); ++k) {
      if (gradients[k].defined()) gradients[k].copy_(sums[k]);
    }
  }

  bool is_listed() const { return scoring_.support().is_list(); }
  /// The logits in a row of the job.
  int64_t width() const { return is_listed() ? scoring_.support().ids().size(-1) : vocabulary(); }

  at::Tensor listed_ids(int64_t first, const Job& chunk) const {
    return scoring_.support()
        .ids()
        .reshape({-1, width()})
        .narrow(0, first, chunk.data().size(0))
        .flatten();
  }

  /// [rows, K, hidden], with 0 for padding.
  at::Tensor listed_weights(int64_t first, const Job& chunk) const {
    const at::Tensor& flags = chunk.inputs[1].tensor;
    return weight_.tensor.index_select(0, listed_ids(first, chunk))
        .to(dtype_)
        .view({flags.size(0), flags.size(1), weight_.tensor.size(1)})
        .masked_fill_(flags.logical_not().unsqueeze(2), 0);
  }

  void add_listed_gradients(int64_t first, const Job& chunk, const at::Tensor& hidden,
                            const Tensors& sums) const {
    const at::Tensor &of_logits = chunk.data(), ids = listed_ids(first, chunk);
    const at::Tensor dropped = chunk.mask.logical_not().unsqueeze(1);
    if (sums[0].defined()) {
      const at::Tensor of_hidden = of_logits.unsqueeze(1).bmm(listed_weights(first, chunk));
      as_rows(sums[0])
          .narrow(0, first, hidden.size(0))
          .copy_(of_hidden.squeeze(1).masked_fill_(dropped, 0));
    }
    if (sums[1].defined()) {
      const at::Tensor kept = hidden.masked_fill(dropped, 0).unsqueeze(1);
      add_to_rows(sums[1], ids, of_logits.unsqueeze(2).mul(kept).flatten(0, 1));
    }
    if (sums[2].defined()) add_to_rows(sums[2], ids, of_logits.flatten());
  }

  Input logits_stand_in() const {
    const at::Tensor &hidden = hidden_.tensor, &weight = weight_.tensor;
    if (hidden.dim() == 0) call_.refuse("hidden", "have a last dimension", "shape []");
    if (weight.dim() != 2 || weight.sym_size(1) != hidden.sym_size(-1) ||
        weight.sym_size(0).maybe_as_int().value_or(0) > math::kLargestVocabulary) {
      call_.refuse_shape(weight_, "be [at most 16777216 tokens, the last dimension] of", hidden_);
    }
    if (bias_.tensor.defined() && bias_.tensor.sym_sizes() != weight.sym_sizes().slice(0, 1)) {
      call_.refuse_shape(bias_, "hold one value for each row of", weight_);
    }
    c10::SymDimVector sizes(hidden.sym_sizes());
    sizes.back() = weight.sym_size(0);
    return {new_tensor(hidden, {}, dtype_).expand_symint(sizes), "logits"};
  }

  int64_t vocabulary() const { return weight_.tensor.size(0); }
  at::IntArrayRef row_shape() const {
    return hidden_.tensor.sizes().slice(0, hidden_.tensor.dim() - 1);
  }
  at::Tensor as_rows(const at::Tensor& hidden) const {
    return hidden.reshape({c10::multiply_integers(row_shape()), hidden.size(-1)});
  }

  /// Calls `body(slab)`, where `slab(tensor, dim)` is the next part of the vocabulary.
  template <class Body>
  void each_slab(Body body) const {
    const int64_t size = weight_.tensor.is_cpu() ? kCpuSlab : kSlab;
    for (int64_t first = 0; first < vocabulary(); first += size) {
      body([=](const at::Tensor& tensor, int64_t dim) {
        return tensor.slice(dim, first, first + size);
      });
    }
  }

  /// The dtype of a matrix product's factors: half precision only where that is faster.
  at::ScalarType factor_dtype() const {
    const at::ScalarType given = hidden_.tensor.scalar_type();
    const bool as_given =
        hidden_.tensor.is_cuda() && dtype_ == at::kFloat && given == weight_.tensor.scalar_type();
    return as_given ? given : dtype_;
  }

  /// Most of the logits' gradient lies below float16's range. If it is to be rounded to that, this
  /// moves it to the top of the range in place, and gives the factor.
  at::Tensor scale_for_float16(const at::Tensor& gradient) const {
    if (factor_dtype() != at::kHalf || gradient.numel() == 0) return {};
    const at::Tensor peak = at::linalg_vector_norm(gradient, math::kInfinity);
    at::Tensor scale = peak.nan_to_num(1, 1).clamp_min(0x1p-100).reciprocal().mul(0x1p14);
    gradient.mul_(scale);
    return scale;
  }

  /// sum += a b / scale, where the product is never rounded to half precision.
  void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                   const at::Tensor& scale = {}) const {
    const at::ScalarType factors = factor_dtype();
    if (factors == dtype_) {
      sum.addmm_(a.to(dtype_), b.to(dtype_));
      return;
    }
    const at::Tensor product = at::mm(a.to(factors), b.to(factors), dtype_);
    scale.defined() ? sum.addcdiv_(product, scale) : sum.add_(product);
  }

  void set_product(const at::Tensor& product, const at::Tensor& a, const at::Tensor& b) const {
    if (factor_dtype() != dtype_) return add_product(product.zero_(), a, b);
    product.addmm_(a.to(dtype_), b.to(dtype_), /*beta=*/0);
  }

  /// Only the bias can ban a token: an infinite factor would put NaN into the other's gradient.
  static void refuse_bans(const at::Tensor& product) {
    product.nan_to_num_(math::kNan, math::kInfinity, math::kNan);
  }

  /// Calls `body(first row, job, hidden states)` for each chunk, with the job's logits filled in.
  template <class Body>
  void each_chunk(Body body) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor hidden = as_rows(hidden_.tensor);
    const int64_t rows = hidden.size(0);
    const int64_t per_row = is_listed() ? 16 * width() * hidden.size(1) : vocabulary();
    const int64_t usual = std::max<int64_t>(kChunkElements / std::max<int64_t>(per_row, 1), 1);
    const int64_t size = std::min(call_.chunk_size.value_or(usual), rows);
    const at::Tensor room = new_tensor(hidden, {size, width()}, dtype_);
    const at::Tensor bias =
        bias_.tensor.defined() ? with_infinite_bans(bias_.tensor) : at::Tensor();

    Job flat = scoring_.job();
    flat.whole = &scoring_.job();
    each_row_operand(flat, [&](const at::Tensor& x) {
      const at::Tensor aligned = x.dim() > std::ssize(row_shape()) ? x.squeeze(-1) : x;
      return aligned.expand(row_shape()).reshape({rows});
    });
    const Support& support = scoring_.support();
    const at::Tensor flags = support.is_given()
                                 ? support.flags().expand_as(flat.data()).reshape({rows, width()})
                                 : at::Tensor();
    for (int64_t first = 0; first < rows; first += size) {
      const at::Tensor part = hidden.slice(0, first, first + size);
      const at::Tensor logits = room.narrow(0, 0, part.size(0));
      Job chunk = flat;
      chunk.inputs[0].tensor = logits;
      if (flags.defined()) chunk.inputs[1].tensor = flags.slice(0, first, first + size);
      each_row_operand(chunk, [&](const at::Tensor& x) { return x.slice(0, first, first + size); });
      if (is_listed()) {
        logits.copy_(listed_weights(first, chunk).bmm(part.to(dtype_).unsqueeze(2)).squeeze(2));
        refuse_bans(logits);
      } else {
        const KeptRows kept(chunk);
        const at::Tensor states = kept.of(part);
        each_slab([&](auto slab) {
          const at::Tensor own = slab(logits, 1);
          const at::Tensor product =
              kept.are_all() ? own : own.new_empty({states.size(0), own.size(1)});
          set_product(product, states, slab(weight_.tensor, 0).t());
          refuse_bans(product);
          kept.put(own, product);
        });
      }
      if (bias.defined())
        logits.add_(is_listed() ? bias.take(listed_ids(first, chunk)).view_as(logits) : bias);
      body(first, chunk, part);
    }
  }

  template <class Change>
  static void each_row_operand(Job& job, Change change) {
    const auto apply = [&](at::Tensor& x) {
      if (x.defined()) x = change(x);
    };
    for (at::Tensor* x : {&job.mask, &job.row_used}) apply(*x);
    for (Input& input : job.row_inputs) apply(input.tensor);
    std::ranges::for_each(job.row_outputs, apply);
  }

  const LinearTokenLogProbsCall& call_;
  Input hidden_, weight_, bias_;
  at::ScalarType dtype_;  ///< Of the logits.
  TokenScoring scoring_;
};

}  // namespace

Tensors forward(const LinearTokenLogProbsCall& call) { return LinearScoring(call).forward(); }
Tensors backward(const LinearTokenLogProbsCall& call) { return LinearScoring(call).backward(); }

}  // namespace rlguard::ops
