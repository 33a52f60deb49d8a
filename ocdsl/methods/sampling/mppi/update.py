"""The second kernel of an update: it joins the tasks' sums, moves the plan, and tunes the next search.

It knows nothing of the model, so one compiled kernel serves every problem.
"""

import math

from ocdsl.lowering.kernel import Window
from ocdsl.methods.sampling.mppi.memory import Dial, Mode, Sum
from ocdsl.methods.sampling.mppi.rollouts import coldness, weight
from ocdsl_codegen import F64, I32, Kernel, Type, Value, clamp, lane_min, lane_sum, maths, select

LANES = 32
NARROWEST = 2.0**-8  # of the reach
PARTS = ("low", "high", "base", "reach", "plan")  # of the memory; a launch says where each starts

_OCTAVES, _BISECTIONS = 64, 9  # of temperatures below the spread of the costs
_FEWEST = 6  # paths that count, however few are drawn
_CAUTION = 0.8
_RETREAT, _ADVANCE = 0.7, 1.6  # the most that sigma changes in an update
_CROWDED = 0.2  # if a smaller share of the paths survives, it retreats
_MOST_GROWTH = 1e9  # of the reach over its base


class UpdateKernel:
    def __init__(self, real: Type) -> None:
        k = self.kernel = Kernel("mppi_update", LANES)
        self.real, self.memory, self.sums = real, k.output("memory", F64), k.input("sums", F64)
        self.tasks, self.width, self.levers = (k.scalar(name, I32) for name in ("tasks", "width", "levers"))
        self.parts = {name: Window(self.memory, k.scalar(name, I32)) for name in PARTS}
        memory, mode = self.memory, self.memory[Dial.MODE]
        self.steps = memory[Dial.STEPS].astype(I32)
        self.cold = coldness(mode, memory[Dial.TEMPERATURE], real).astype(F64)
        least = k.variable(k.value(math.inf, F64), varying=False)
        with k.loop(self.tasks) as task:
            least.value = maths.minimum(least.value, self._row(task)[Sum.LEAST])
        self.least = least.value
        totals = self._totals()
        self._move(totals[Sum.WEIGHT])
        memory[Dial.SURVIVORS], memory[Dial.UNDEFINED] = totals[Sum.SURVIVORS], totals[Sum.UNDEFINED]
        memory[Dial.LEAST] = self.least
        ess = totals[Sum.WEIGHT] * totals[Sum.WEIGHT] / totals[Sum.SQUARES]
        memory[Dial.ESS] = select(totals[Sum.SURVIVORS] > 0, ess, 0)
        with k.when(mode.eq(Mode.SEARCH) & (memory[Dial.FRACTION] > 0)):
            self._temper()
        with k.when(mode.eq(Mode.SEARCH) & (memory[Dial.ADAPTS] > 0)):
            self._focus(totals)
            self._reach()
        memory[Dial.ROUND] += 1
        memory[Dial.SHIFT], memory[Dial.STRETCH], memory[Dial.HELD] = 0, 1, memory[Dial.STEPS]

    def _row(self, task: Value | int) -> Window:
        return Window(self.sums, task * self.width)

    def _fade(self, task: Value) -> Value:
        return weight(self._row(task)[Sum.LEAST] - self.least, self.cold)

    def _totals(self) -> dict[Sum, Value]:
        k = self.kernel
        totals = {name: k.variable(k.value(0, F64), varying=False) for name in Sum if name != Sum.LEAST}
        with k.loop(self.tasks) as task:
            fade = self._fade(task)
            factors = {Sum.WEIGHT: fade, Sum.CAUTIOUS: fade, Sum.SQUARES: fade * fade}
            for name, total in totals.items():
                total.value += self._row(task)[name] * factors.get(name, 1)
        return {name: total.value for name, total in totals.items()}

    def _move(self, total: Value) -> None:
        """The noise is averaged before it is cut off at the bounds, so that a plan can reach them."""
        k, parts, entries = self.kernel, self.parts, self.steps * self.levers
        plan, rate = parts["plan"], select(total > 0, self.memory[Dial.RATE] / total, 0)
        with k.spread(entries) as entry:
            plan[entry] = 0
        with k.loop(self.tasks) as task:
            fade = self._fade(task)
            with k.when(fade > 0), k.spread(entries) as entry:
                plan[entry] += fade * self._row(task)[len(Sum) + entry]
        with k.loop(self.levers) as j:
            reach, low, high = (parts[name][j] for name in ("reach", "low", "high"))
            with k.spread(self.steps) as step:
                entry = step * self.levers + j
                shifted = self._row(0)[len(Sum) + entries + entry]
                plan[entry] = clamp(shifted + rate * reach * plan[entry], low, high)

    def _temper(self) -> None:
        """The temperature at which the wanted share of the first paths would have counted."""
        k, real = self.kernel, self.real
        pilot, costs = k.input("pilot", real), k.scratch("costs", real)
        blocks = (pilot.size + (LANES - 1)) >> int(math.log2(LANES))
        low, high, count = (k.variable(k.value(start, real)) for start in (math.inf, -math.inf, 0))
        with k.loop(blocks) as block:
            place = block * LANES + k.lane
            costs[block] = cost = select(place < pilot.size, pilot[place], math.inf)
            low.value = maths.minimum(low.value, cost)
            high.value = select(cost < math.inf, maths.maximum(high.value, cost), high.value)
            count.value += (cost < math.inf).astype(real)
        least, alive = lane_min(low.value), lane_sum(count.value).astype(F64)
        spread = -lane_min(-high.value).astype(F64) - least.astype(F64)
        wanted = maths.maximum(self.memory[Dial.FRACTION] * alive, maths.minimum((alive + 1) / 2, _FEWEST))
        with k.when((spread > 0) & (spread < math.inf)):
            # In logarithms, from the middle of the range.
            found = k.variable(maths.log(spread) - _OCTAVES / 2 * math.log(2), varying=False)
            stride = k.variable(k.value(_OCTAVES / 4 * math.log(2), F64), varying=False)
            with k.loop(_BISECTIONS):
                cold = coldness(k.value(Mode.SEARCH, F64), maths.exp(found.value), real)
                total, squares = (k.variable(k.value(0, real)) for _ in range(2))
                with k.loop(blocks) as block:
                    w = weight(costs[block] - least, cold)
                    total.value, squares.value = total.value + w, squares.value + w * w
                ess = lane_sum(total.value) * lane_sum(total.value) / lane_sum(squares.value)
                found.value += select(ess.astype(F64) < wanted, stride.value, -stride.value)
                stride.value *= 0.5
            self.memory[Dial.TEMPERATURE] = maths.maximum(maths.exp(found.value), self.memory[Dial.LAMBDA])

    def _focus(self, totals: dict[Sum, Value]) -> None:
        """Narrower if the cautious paths have too much of the weight, or few paths survive; else wider."""
        share = totals[Sum.CAUTIOUS] / totals[Sum.WEIGHT]
        roomy = totals[Sum.SURVIVORS] > _CROWDED * self.kernel.scalar("paths", F64)
        # Even weights give them an eighth, and the fewer paths count, the more they may have.
        rest = 1 - self.memory[Dial.FRACTION]
        allowed = (1 + _CAUTION * rest * rest) / 8
        factor = select(roomy, clamp(maths.sqrt(maths.sqrt(allowed / share)), _RETREAT, _ADVANCE), _RETREAT)
        narrowest = self.kernel.scalar("narrowest", F64)
        self.memory[Dial.FOCUS] = clamp(self.memory[Dial.FOCUS] * factor, narrowest, 1)

    def _reach(self) -> None:
        """Each grows by one factor, to cover the plan's own size, within half the width of its bounds."""
        k, parts = self.kernel, self.parts
        growth = k.variable(k.value(1, F64), varying=False)
        with k.loop(self.levers) as j:
            squares = k.variable(k.value(0, F64), varying=False)
            with k.loop(self.steps) as step:
                lever = parts["plan"][step * self.levers + j]
                squares.value += lever * lever
            needed = maths.sqrt(squares.value / self.steps.astype(F64)) / parts["base"][j]
            growth.value = select((needed > growth.value) & (parts["base"][j] > 0), needed, growth.value)
        with k.loop(self.levers) as j:
            half = (parts["high"][j] - parts["low"][j]) / 2
            parts["reach"][j] = maths.minimum(
                maths.minimum(growth.value, _MOST_GROWTH) * parts["base"][j], half
            )
