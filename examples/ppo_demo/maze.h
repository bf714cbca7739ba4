// The task: walk from a random cell to a random goal. An episode ends there, or after kMaxMoves.
#pragma once

#include <array>
#include <random>
#include <string_view>

namespace demo::maze {

inline constexpr int kActions = 4;
inline constexpr int kFeatures = 4 + kActions;
inline constexpr int kMaxMoves = 32;

// clang-format off
inline constexpr auto kMap = std::to_array<std::string_view>({
    "###############",
    "#.....#.......#",
    "#.###.#.###.#.#",
    "#...#.....#.#.#",
    "###.#.###...#.#",
    "#.....#...#...#",
    "#.###.###.###.#",
    "#...#...#.....#",
    "#.#.###.#####.#",
    "#.#...........#",
    "###############",
});
// clang-format on

struct Cell {
  int row;
  int column;

  bool operator==(const Cell&) const = default;
};

inline bool is_wall(Cell cell) { return kMap[cell.row][cell.column] == '#'; }

inline Cell neighbour(Cell cell, int action) {
  constexpr std::array<Cell, kActions> kOffsets{{{-1, 0}, {1, 0}, {0, -1}, {0, 1}}};
  return {cell.row + kOffsets[action].row, cell.column + kOffsets[action].column};
}

inline Cell random_free_cell(std::mt19937& random) {
  while (true) {
    const Cell cell{static_cast<int>(random() % kMap.size()),
                    static_cast<int>(random() % kMap[0].size())};
    if (!is_wall(cell)) return cell;
  }
}

class Episode {
 public:
  explicit Episode(std::mt19937& random) : cell_(random_free_cell(random)), goal_(cell_) {
    while (at_goal()) goal_ = random_free_cell(random);
  }

  bool at_goal() const { return cell_ == goal_; }
  bool is_banned(int action) const { return is_wall(neighbour(cell_, action)); }

  /// The distance to the wall in each direction, the position, and the offset to the goal.
  std::array<int, kFeatures> observe() const {
    return {sight(0),
            sight(1),
            sight(2),
            sight(3),
            cell_.row,
            cell_.column,
            goal_.row - cell_.row,
            goal_.column - cell_.column};
  }

  void move(int action) {
    cell_ = neighbour(cell_, action);
    ++moves_;
  }

  /// Nothing away from the goal, and more for a shorter way to it.
  float reward() const { return at_goal() ? 1 - 0.5F * static_cast<float>(moves_) / kMaxMoves : 0; }

 private:
  int sight(int action) const {
    int distance = 0;
    for (Cell seen = neighbour(cell_, action); !is_wall(seen); seen = neighbour(seen, action)) {
      ++distance;
    }
    return distance;
  }

  Cell cell_;
  Cell goal_;
  int moves_ = 0;
};

}  // namespace demo::maze
