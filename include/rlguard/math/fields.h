// Structs of lanes, which drivers store, shuffle and convert one field at a time.
#pragma once

#include "rlguard/math/lanes.h"

/// Lists a struct's members: lanes, or other such structs.
#define RLGUARD_FIELDS(...)                            \
  template <class Visit>                               \
  RLGUARD_INLINE void each_field(Visit&& visit) {      \
    ::rlguard::math::visit_fields(visit, __VA_ARGS__); \
  }                                                    \
  using HasFields = void

namespace rlguard::math {

template <class Visit, class Member>
RLGUARD_INLINE void visit_field(Visit& visit, Member& member) {
  if constexpr (requires { typename Member::HasFields; }) {
    member.each_field(visit);
  } else {
    visit(member);
  }
}

template <class Visit, class... Members>
RLGUARD_INLINE void visit_fields(Visit& visit, Members&... members) {
  (visit_field(visit, members), ...);
}

/// Calls `body(0)` to `body(N - 1)`, unrolled so that arrays stay in registers.
template <int N, class Body>
RLGUARD_INLINE void repeat(Body&& body) {
  if constexpr (N > 0) {
    repeat<N - 1>(body);
    body(N - 1);
  }
}

template <class V, int N>
struct Array {
  V items[N > 0 ? N : 1];

  RLGUARD_INLINE V& operator[](int i) { return items[i]; }
  RLGUARD_INLINE const V& operator[](int i) const { return items[i]; }

  template <class Visit>
  RLGUARD_INLINE void each_field(Visit&& visit) {
    repeat<N>([&](int i) { visit_field(visit, items[i]); });
  }
  using HasFields = void;
};

template <class V>
struct Nothing {
  template <class Visit>
  RLGUARD_INLINE void each_field(Visit&& /*visit*/) {}
  using HasFields = void;
};

template <class V>
RLGUARD_INLINE Nothing<V> merge(const Nothing<V>& a, const Nothing<V>& /*b*/) {
  return a;
}

/// No less than the number of fields of S, whose lanes are V.
template <class S, class V>
inline constexpr int kFieldsOf = (sizeof(S) + sizeof(V) - 1) / sizeof(V);

/// The S whose i-th field is `field(i)`.
template <class S, class Field>
RLGUARD_INLINE S from_fields(Field&& field) {
  S result{};
  int i = 0;
  result.each_field([&](auto& lane) { lane = field(i++); });
  return result;
}

/// Calls `visit(i, lane)` for each field.
template <class S, class Visit>
RLGUARD_INLINE void for_fields(S fields, Visit&& visit) {
  int i = 0;
  fields.each_field([&](auto& lane) { visit(i++, lane); });
}

template <class V, class S>
RLGUARD_INLINE Array<V, kFieldsOf<S, V>> to_array(const S& fields) {
  Array<V, kFieldsOf<S, V>> lanes{};
  for_fields(fields, [&](int i, const V& lane) { lanes[i] = lane; });
  return lanes;
}

/// The To whose fields are `change(lane)` for each V lane of `from`.
template <class To, class V, class From, class Change>
RLGUARD_INLINE To map_fields(const From& from, Change&& change) {
  const auto lanes = to_array<V>(from);
  return from_fields<To>([&](int i) { return change(lanes[i]); });
}

template <class V, class S>
RLGUARD_INLINE S select_fields(MaskOf<V> mask, const S& yes, const S& no) {
  const auto first = to_array<V>(yes);
  const auto second = to_array<V>(no);
  return from_fields<S>([&](int i) { return select(mask, first[i], second[i]); });
}

/// Merges two states of the given sizes. An empty side is ignored whatever it holds, so no `merge`
/// has to care, and merging with it changes no bit.
template <class V, class S>
RLGUARD_INLINE S merge_unless_empty(const S& a, V a_size, const S& b, V b_size) {
  if constexpr (std::is_floating_point_v<V>) {
    // A branch does not keep both sides in registers until the merge is done.
    return b_size > 0 ? (a_size > 0 ? merge(a, b) : b) : a;
  } else {
    S both = merge(a, b);
    if (!any(!(min(a_size, b_size) > V(0)))) return both;
    return select_fields<V>(b_size > V(0), select_fields<V>(a_size > V(0), both, b), a);
  }
}

}  // namespace rlguard::math
