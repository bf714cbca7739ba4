// Operators are given wild options, offsets, ids and shapes. Each call is refused by name or
// returns; the sanitized subjects show that none leaves its memory.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>

#include "support/dice.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

class Hostile : public SubjectTest {
 protected:
  at::Tensor tensor_for(const std::string& name, std::vector<int64_t> shape, Dice& dice) const {
    const int64_t positions = shape[0];
    const bool indexes =
        name == "tokens" || name == "groups_tensor" || name == "offsets" || name.ends_with("count");
    if (name == "tokens" || (name.ends_with("_tensor") && !indexes) || name == "bootstrap" ||
        (name == "mask" && dice.one_in(4)))
      shape.pop_back();
    if (dice.one_in(30)) shape.push_back(dice.below(3));
    at::Tensor values = normal(shape, dice.below(100)).mul(indexes ? 4 : 1);
    if (name == "offsets") values = at::arange(4).mul(positions).div(3, "floor");
    const bool flags = name == "mask" || name == "done" || name == "terminated";
    if (flags && !dice.one_in(8)) values = values.gt(0);
    const at::ScalarType floating =
        dice.pick({at::kFloat, at::kFloat, at::kHalf, at::kBFloat16, at::kDouble});
    values = values.to(indexes != dice.one_in(30)
                           ? dice.pick({at::kLong, at::kLong, at::kInt, at::kChar})
                           : floating);
    if (dice.one_in(flags ? 8 : 2)) dice.scramble(values, dice.pick({1, 5}));
    return place(values);
  }

  c10::IValue value_for(const c10::Argument& argument, const std::vector<int64_t>& shape,
                        Dice& dice) const {
    const std::string& name = argument.name();
    const std::string type = argument.type()->str();
    const bool likely =
        (name == "offsets" && shape.size() == 1) || name == "mask" || name == "on_nonfinite";
    if (argument.default_value() && !dice.one_in(likely ? 2 : 8)) return *argument.default_value();
    const auto number = [&] {
      return dice.pick({0.0, 0.5, 1.0, 2.0, 30.0, -1.0, 1e-300, 1e30, 1e300, kInf, kNan});
    };
    if (type == "Tensor[]")
      return std::vector{tensor_for(name, shape, dice), tensor_for(name, shape, dice)};
    if (type.starts_with("Tensor")) return tensor_for(name, shape, dice);
    if (type == "float[]?") return std::vector{number(), number()};
    if (type == "int[]?") return std::vector{dice.below(9) - 3, dice.below(9)};
    if (type.starts_with("float")) return number();
    if (type.starts_with("int") || type.starts_with("SymInt"))
      return dice.pick<int64_t>({0, 1, -1, 2, -3, INT64_MAX, INT64_MIN});
    if (type == "bool") return dice.one_in(2);
    if (name == "on_nonfinite") return dice.pick({"skip", "skip_row", "propagate", "raise"});
    if (name == "reduction") return dice.pick({"none", "sum", "seq_mean_token_mean"});
    if (name == "kind") return dice.pick({"gspo", "gmpo", "sapo", "k1"});
    return argument.default_value().value_or(c10::IValue());
  }
};

TEST_P(Hostile, ACallIsRefusedByNameOrReturns) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  int returned = 0;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (!name.name.starts_with("rlguard::") || name.name.starts_with("rlguard::_")) continue;
    const auto op = dispatcher.findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
    fuzz(name.name + name.overload_name, 12, [&](Dice& dice, uint64_t seed) {
      std::vector<int64_t> shape(1 + dice.below(2));
      for (int64_t& size : shape) size = dice.below(dice.pick({4, 40}));
      std::vector<c10::IValue> stack;
      for (const c10::Argument& argument : op.schema().arguments())
        stack.push_back(value_for(argument, shape, dice));
      const std::string refusal = message_of<c10::Error>([&] { op.callBoxed(stack); });
      returned += refusal == "(nothing was thrown)" ? 1 : 0;
      const bool named = refusal.starts_with(name.name.substr(std::size("rlguard::") - 1) + ": ");
      EXPECT_TRUE(named || refusal == "(nothing was thrown)" || refusal.ends_with("is 'raise'"))
          << name << ", seed " << seed << ": " << refusal;
    });
  }
  EXPECT_GT(returned, 0);
}

RLGUARD_ON_EVERY_SUBJECT(Hostile);

}  // namespace
}  // namespace rlguard::test
