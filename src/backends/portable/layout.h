// How positions and rows are laid out as tensors that broadcast against each other.
#pragma once

#include <memory>

#include "core/job.h"

namespace rlguard::portable {

enum class Fold : uint8_t { kSum, kMin, kMax };

/// It keeps `dim`. The order and the accuracy of a device's own sum are not ours to choose: on the
/// CPU it changes with the number of threads.
at::Tensor pairwise_sum(at::Tensor values, int64_t dim);

/// A bool for each offset; undefined unless the job has not checked them.
at::Tensor find_bad_offsets(const ops::Job& job);

class Layout {
 public:
  /// If any of `bad_offsets` is true, row 0 has every position.
  static std::unique_ptr<Layout> of(const ops::Job& job, const at::Tensor& bad_offsets);
  virtual ~Layout() = default;

  /// An operand with a value per position, by the rules of ops::Input, at its full size.
  virtual at::Tensor positions(const at::Tensor& operand) const = 0;
  virtual void write_positions(const at::Tensor& output, const at::Tensor& values) const = 0;
  /// Each position's distance from the start of its row.
  virtual at::Tensor steps() const = 0;

  /// The value `reach` positions on in the row, or `otherwise` past its end.
  virtual at::Tensor ahead(const at::Tensor& positions, int64_t reach,
                           const at::Tensor& otherwise) const = 0;
  /// No row is longer.
  virtual int64_t longest() const = 0;

  /// A row operand, as values that broadcast along each row.
  virtual at::Tensor rows(const at::Tensor& operand) const = 0;
  /// Reduces each row, to values that broadcast along it. A row of no length gives 0.
  virtual at::Tensor fold(Fold how, const at::Tensor& positions) const = 0;
  /// Such values in one dimension, with one element for each row.
  virtual at::Tensor list(const at::Tensor& rows) const = 0;
  /// The number of rows that the health counts.
  virtual at::Tensor row_count() const = 0;
  /// The row-major index of the position `steps` into each row.
  virtual at::Tensor index_at(const at::Tensor& steps) const = 0;
};

}  // namespace rlguard::portable
