// Seeded choices for the fuzz tests. RLGUARD_FUZZ="first_seed rounds" asks for a longer run.
#pragma once

#include <ATen/ops/empty.h>

#include <cstdlib>
#include <random>
#include <sstream>

namespace rlguard::test {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool one_in(int64_t odds) { return below(odds) == 0; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  /// Overwrites one element in `odds` of a contiguous tensor with random bits.
  void scramble(const at::Tensor& tensor, int64_t odds) {
    auto* bytes = static_cast<uint8_t*>(tensor.mutable_data_ptr());
    for (int64_t i = 0; i < tensor.numel(); ++i) {
      if (!one_in(odds)) continue;
      std::generate_n(bytes + i * tensor.element_size(), tensor.element_size(),
                      [&] { return tensor.scalar_type() == at::kBool ? below(2) : below(256); });
    }
  }

 private:
  std::mt19937_64 random_;
};

/// Calls `play(dice, seed)`, `usual_rounds` times unless the variable says otherwise.
template <class Play>
void fuzz(const std::string& name, uint64_t usual_rounds, Play play) {
  uint64_t first = 0, rounds = usual_rounds, salt = 0;
  if (const char* asked = std::getenv("RLGUARD_FUZZ")) std::istringstream(asked) >> first >> rounds;
  for (const char c : name) salt = salt * 131 + c;
  for (uint64_t seed = first; seed < first + rounds; ++seed) {
    Dice dice(salt + seed * 0x9e3779b97f4a7c15);
    play(dice, seed);
  }
}

}  // namespace rlguard::test
