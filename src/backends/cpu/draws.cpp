// Sampling on the CPU: a thread draws from a whole row, or from many short ones, in the compute
// type.
#include "backends/common/draws.h"

#include <memory>

#include "backends/cpu/driver.h"
#include "backends/cpu/sweeper.h"

namespace rlguard::cpu {
namespace {

template <class T>
void draw_short_rows(const Target& target, const Toolkit<T>& toolkit, const Launch& launch,
                     int64_t begin, int64_t end) {
  const auto draws = std::make_unique<ShortDraws<T>>();
  draws->tokens = static_cast<int>(launch.geometry.length);
  const int64_t neighbours = launch.geometry.row_sizes[0];
  for (int64_t first = begin; first < end; first += draws->rows) {
    draws->rows = static_cast<int>(
        std::min({end - first, neighbours - first % neighbours, int64_t{ShortDraws<T>::kRows}}));
    const Rows rows{first, draws->rows, launch.geometry.locate(first)};
    const kernels::Operand& logits = launch.inputs[0];
    toolkit.read({block_of(logits, rows).first, rows.count, draws->tokens, logits.strides.step,
                  ShortDraws<T>::kRows},
                 &draws->logits[0][0]);
    for (int k = 0; k < math::kDrawFields; ++k)
      toolkit.read(block_of(launch.row_outputs[k], rows), draws->plan[k]);
    target.float64.read(block_of(launch.row_inputs[kernels::kRandomInput], rows), draws->randoms);
    toolkit.draw_short(*static_cast<const math::SampleParams*>(launch.params), *draws);
    toolkit.write(block_of(launch.row_outputs[kernels::kTokenOutput], rows), draws->drawn);
    toolkit.write(block_of(launch.row_outputs[kernels::kLogProbOutput], rows), draws->log_probs);
    toolkit.write(block_of(launch.row_outputs[kernels::kFloorOutput], rows), draws->floors);
  }
}

template <class T>
void draw_rows(const Target& target, const Toolkit<T>& toolkit, const Launch& launch, int64_t begin,
               int64_t end) {
  const auto count = static_cast<int>(launch.geometry.length);
  if (count <= ShortDraws<T>::kTokens) return draw_short_rows(target, toolkit, launch, begin, end);
  const int64_t room = count + 2 * kMaxLanes;
  const auto memory = std::make_unique_for_overwrite<T[]>(4 * room);
  const Candidates<T> row{&memory[0], &memory[room], count};
  const Candidates<T> scratch{&memory[2 * room], &memory[3 * room], 0};
  const auto& params = *static_cast<const math::SampleParams*>(launch.params);
  const kernels::Operand& logits = launch.inputs[0];

  for (int64_t number = begin; number < end; ++number) {
    const kernels::RowIndex index = launch.geometry.locate(number);
    const kernels::RowDraw<T> draw(launch, index);
    if (!draw.plan().is_random()) {
      draw.write_planned();
      continue;
    }
    const Line line = line_at(logits, index.offset(logits.strides), logits.strides.step);
    const bool is_direct = line.dtype == kernels::kDTypeOf<T> && line.step == 1;
    if (!is_direct) toolkit.read({line, count}, row.logits);
    const T* values = is_direct ? static_cast<const T*>(line.data) : row.logits;
    const Drawn drawn = toolkit.draw(params, draw.plan(), draw.uniform(), values, row, scratch);
    draw.write_drawn(drawn.token, values[drawn.token], drawn.total, static_cast<T>(drawn.floor));
  }
}

}  // namespace

void draw(const Target& target, const Launch& launch, kernels::Services& services) {
  run(target, launch, services, [&](int64_t begin, int64_t end) {
    launch.float64 ? draw_rows(target, target.float64, launch, begin, end)
                   : draw_rows(target, target.float32, launch, begin, end);
  });
}

}  // namespace rlguard::cpu
