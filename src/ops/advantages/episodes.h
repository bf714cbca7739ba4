// The episodes within the rows of a scan. The recursion itself only passes over a bad step, so
// where there is one, these whole-tensor steps first keep it from reaching another episode.
#pragma once

#include "core/job.h"

namespace rlguard::ops {

class Episodes {
 public:
  /// `job` is one of math::Trace that has flags, on any device but Meta.
  Episodes(const Job& job, bool has_next_values);

  /// Bool: the kept steps that are done but not terminated, and have no value to bootstrap from.
  at::Tensor open_time_limits() const;
  /// Whether the host can see that there is none, without the long search for the episodes.
  static bool shows_no_time_limit(const Job& job);

  /// The job with no bad value in a `next_values` or `bootstrap` that is never used.
  Job without_unused_values() const;

  /// Moves the flag of each bad step that ends an episode to the last good step of that episode.
  void keep_ends(Job& job) const;

  /// Masks out the good steps of each episode that has a bad one, and gives their number.
  at::Tensor drop_bad_episodes(Job& job) const;

 private:
  /// A value for each step, with those of a row side by side; and back.
  at::Tensor flat(const Input& input) const;
  at::Tensor shaped(const at::Tensor& steps) const;

  at::Tensor bad_steps(Job job) const;
  /// Whether `steps` holds anywhere in the same episode.
  at::Tensor in_episode_of(const at::Tensor& steps) const;
  /// The last of `steps` among those with the same id.
  at::Tensor last_of(const at::Tensor& steps, const at::Tensor& ids) const;

  const Job& job_;
  bool has_next_values_;
  int64_t id_count_;
  at::Tensor places_, rows_, episodes_;
  at::Tensor kept_, terminated_, ends_;
};

}  // namespace rlguard::ops
