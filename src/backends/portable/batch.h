// All the data of a job as one run, with the mask, the policy and the health that go with it.
#pragma once

#include "backends/portable/lanes.h"
#include "backends/portable/layout.h"

namespace rlguard::portable {

class Batch {
 public:
  using Lanes = portable::Lanes;

  /// Screens the inputs, and drops flawed rows if the policy says so.
  Batch(const ops::Job& job, math::Domain (*domain)(int), int behavior_input, double bad_fill);

  /// What a formula sees as a position: all of them at once.
  class Position {
   public:
    explicit Position(Batch& batch) : batch_(batch) {}

    const Lanes& operator[](int k) const { return batch_.inputs_[k]; }

    void store_temp(int k, const Lanes& x) const;
    math::Place<Lanes> place() const;

    Lanes if_used(const Lanes& x) const { return only(used(), x); }
    void add_unmasked(Lanes& sum, const Lanes& x) const;
    void add(Lanes& sum, const Lanes& x) const { add_unmasked(sum, if_used(x)); }
    void lower(Lanes& low, const Lanes& x) const;
    void raise(Lanes& high, const Lanes& x) const;
    void clamped(const LaneMask& mask) const { batch_.count(kernels::kClamped, mask && used()); }
    void saturated(const LaneMask& mask) const {
      batch_.count(kernels::kSaturated, mask && used());
    }
    void put(int k, const Lanes& x) const;

   private:
    LaneMask used() const { return batch_.used_; }

    Batch& batch_;
  };

  template <class Body>
  void each(Body body) {
    const Position at(*this);
    body(at);
  }

  template <class Body>
  void each_rarely(Body body) {
    each(body);
  }

  template <class Body, class Close>
  void each_in_blocks(Body body, Close close) {
    each(body);
    close();
  }

  static bool reaches(const Lanes& /*position*/) { return true; }

  template <class Step>
  void recur(int k, const Lanes& last, Step step) {
    const Position at(*this);
    at.store_temp(k, solve(step(at), last));
  }

  template <class Value>
  void look_ahead(int k, const Lanes& last, Value value) {
    recur(k, last, [&](const Position& at) { return math::Affine<Lanes>{value(at), Lanes(0.0)}; });
  }

  /// For each row.
  Lanes used() const { return row_used_.to(dtype_); }
  LaneMask flawed() const { return {row_flawed_}; }
  Lanes row_input(int k) const;
  /// Row values in one dimension, as the pool merges them.
  Lanes list(const Lanes& rows) const { return layout_->list(rows.tensor); }

  void count_clamped(const Lanes& rows);
  void poison(Lanes poison) { poison_ = std::move(poison); }
  void write_row_output(int k, const Lanes& values) const;
  /// Takes in what `finish` found, for each row or for the pool.
  void report(const Lanes& saturated, const math::BadValue<Lanes>& fault, bool counts_rows);
  /// Writes `valid`, the counts of used positions and the health.
  void close(const int64_t* label, const at::Tensor& health);

 private:
  Lanes solve(const math::Affine<Lanes>& step, const Lanes& last) const;
  void count(kernels::HealthWord word, const LaneMask& mask);
  void blame(const at::Tensor& faults, const at::Tensor& arguments, const at::Tensor& indices);
  /// Values of rows, or of the pool, in one dimension.
  at::Tensor finished(const at::Tensor& values) const;

  const ops::Job& job_;
  at::ScalarType dtype_;
  ConstantScope constants_;
  std::unique_ptr<Layout> layout_;
  std::vector<Lanes> inputs_;
  LaneMask used_;
  Lanes fill_;  ///< What outputs hold where nothing is used.
  Lanes poison_;
  at::Tensor row_kept_, row_used_, row_flawed_;  ///< Counts stay exact in int64.
  std::vector<at::Tensor> words_;                ///< Of the health.
};

}  // namespace rlguard::portable
